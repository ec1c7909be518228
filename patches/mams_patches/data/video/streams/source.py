"""The frames of a video file."""

from pathlib import Path

import numpy as np

from mams_patches.data.video.container import Opened, open_video
from mams_patches.data.video.streams.aperture import margins_of
from mams_patches.data.video.streams.decoding import decode_by_count, decode_from_keyframes
from mams_patches.data.video.streams.scanning import Index, scan
from mams_patches.data.video.timeline import Keep, T


class StreamSource:
    def __init__(self, path: Path, opened: Opened) -> None:
        self._path = path
        self._scanned = scan(path, *opened)
        self._counted: Index | None = None  # once the whole file has had to be decoded
        self.timeline = self._scanned.timeline
        self.pixel_aspect = float(opened[1].sample_aspect_ratio or 1)
        self.margins = margins_of(path, *opened)

    def decode(self, times: np.ndarray, keep: Keep[T], opened: Opened | None) -> tuple[list[T], np.ndarray]:
        index = self._scanned
        kept = self._from_keyframes(index, times, keep, opened)
        if kept is None and self._counted is None:
            kept, index = decode_by_count(self._path, index, self.timeline.frames_at(times), keep)
            self._counted = index
            if index.timeline is not self.timeline:  # the count was off, so choose again among the frames that exist
                kept = None
        if kept is None:
            assert self._counted is not None
            index = self._counted
            kept = self._from_keyframes(index, times, keep, opened)
        frames = index.timeline.frames_at(times)
        if kept is None:
            kept = decode_by_count(self._path, self._scanned, frames, keep)[0]
        return [kept[frame] for frame in frames.tolist()], index.timeline.times_of(frames)

    def _from_keyframes(
        self, index: Index, times: np.ndarray, keep: Keep[T], opened: Opened | None
    ) -> dict[int, T] | None:
        if index.packets is None:
            return None
        frames = index.timeline.frames_at(times)
        if opened is None:
            with open_video(self._path) as own:
                kept = decode_from_keyframes(own, index, frames, keep, at_start=True)
        else:
            kept = decode_from_keyframes(opened, index, frames, keep, at_start=False)
        if kept is None:
            with open_video(self._path) as again:
                return decode_from_keyframes(again, index, frames, keep, at_start=True, seek=False)
        return kept
