"""The one video reader: frames evenly spaced in time."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mams_patches.data.video.container import BadVideo
from mams_patches.data.video.decoding import decode_by_count, decode_by_stamp
from mams_patches.data.video.timeline import scan


@dataclass(frozen=True)
class Frames:
    pixels: np.ndarray  # uint8 [count, height, width, 3], RGB
    times: np.ndarray  # [count], when each frame appears, in seconds after the video's first


def read_frames(
    path: Path, count: int, *, size: int | None = None, start: float | None = None, end: float | None = None
) -> Frames:
    """Cut the segment into `count` equal parts, and take the frame on screen in the middle of each.

    `size` scales the short side and crops the centre to size x size.
    """
    if count < 1 or (size is not None and size < 1):
        raise ValueError(f"count and size must be positive, not {count} and {size}")
    video = Video(path)
    first, last = video.segment(start, end)
    return video.frames_at(first + (np.arange(count) + 0.5) * (last - first) / count, size)


class Video:
    """A video whose packets have been scanned. It holds no open file and no pictures."""

    def __init__(self, path: Path) -> None:
        self.path = Path(path)
        self._timeline = scan(self.path)

    @property
    def duration(self) -> float:
        return self._timeline.duration

    @property
    def frame_times(self) -> np.ndarray:
        """When each frame appears, in seconds after the first."""
        return self._timeline.times_of(np.arange(len(self._timeline.stamps)))

    def segment(self, start: float | None, end: float | None) -> tuple[float, float]:
        """The part of [start, end] that the video covers."""
        first, last = max(start or 0.0, 0.0), self.duration if end is None else min(end, self.duration)
        if first >= last:
            reason = f"lasts {self.duration:.2f} s, so it has nothing from {first:g} s"
            raise BadVideo(self.path, reason + ("" if end is None else f" to {end:g} s"), "Check the segment's times.")
        return first, last

    def frames_at(self, times: np.ndarray, size: int | None = None) -> Frames:
        timeline = self._timeline
        frames = timeline.frames_at(times)
        pictures = decode_by_stamp(self.path, timeline, frames, size) if timeline.stamps_identify_frames else None
        if pictures is None:
            pictures, decodable = decode_by_count(self.path, timeline, frames, size)
            if decodable is not timeline:  # the count was off, so choose again among the frames that exist
                frames = decodable.frames_at(times)
                pictures, timeline = decode_by_count(self.path, timeline, frames, size)[0], decodable
        return Frames(np.stack([pictures[frame] for frame in frames.tolist()]), timeline.times_of(frames))
