"""The one video reader: frames evenly spaced in time."""

import contextlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import av
import numpy as np
from av.container import InputContainer

from mams_patches.data.video.container import BadVideo, open_video
from mams_patches.data.video.decoding import Keep, T, decode_by_count, decode_by_stamp
from mams_patches.data.video.pictures import PictureMaker
from mams_patches.data.video.timeline import scan

Opened = tuple[InputContainer, av.VideoStream]


@dataclass(frozen=True)
class Frames:
    pixels: np.ndarray  # uint8 [count, height, width, 3], RGB
    times: np.ndarray  # [count], when each frame appears, in seconds after the video's first


@dataclass(frozen=True)
class Sample:
    """Distinct frames that are decoded, and become pixels only when they are asked for."""

    video: "Video"
    decoded: list[av.VideoFrame]
    times: np.ndarray
    segment: tuple[float, float]

    def pixels(self, indices: Iterable[int], size: int | None = None) -> np.ndarray:
        """`size` squashes each whole frame to size x size."""
        make_picture = PictureMaker(self.video.path, self.video.pixel_aspect, size, squash=True)
        make_picture.start_with(self.decoded[0])
        return np.stack([make_picture(self.decoded[index]) for index in indices])


def read_frames(
    path: Path, count: int, *, size: int | None = None, start: float | None = None, end: float | None = None
) -> Frames:
    """Cut the segment into `count` equal parts, and take the frame on screen in the middle of each.

    `size` scales the short side and crops the centre to size x size.
    """
    if count < 1 or (size is not None and size < 1):
        raise ValueError(f"count and size must be positive, not {count} and {size}")
    with open_video(Path(path)) as opened:
        video = Video(path, opened)
        return video.frames_at(video.middles(count, start, end), size, opened)


def sample_frames(path: Path, count: int, *, start: float | None = None, end: float | None = None) -> Sample:
    """The frames of `read_frames`, each once: a very short or still video gives fewer than `count`."""
    with open_video(path) as opened:
        video = Video(path, opened)
        decoded, times = video.decode(video.middles(count, start, end), lambda frame: frame, opened)
    times, firsts = np.unique(times, return_index=True)
    return Sample(video, [decoded[index] for index in firsts], times, video.segment(start, end))


class Video:
    """A video whose packets have been scanned. It holds no open file and no pictures.

    A caller that has the file open passes it as `opened`, and it is not opened again.
    """

    def __init__(self, path: Path, opened: Opened | None = None) -> None:
        self.path = Path(path)
        with contextlib.nullcontext(opened) if opened else open_video(self.path) as (container, stream):
            self._timeline = scan(self.path, container, stream)
            self.pixel_aspect = float(stream.sample_aspect_ratio or 1)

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

    def middles(self, count: int, start: float | None, end: float | None) -> np.ndarray:
        """The middle of each of `count` equal parts of the segment."""
        first, last = self.segment(start, end)
        return first + (np.arange(count) + 0.5) * (last - first) / count

    def shown_at(self, times: np.ndarray) -> np.ndarray:
        """When the frame on screen at each time appeared."""
        return self._timeline.times_of(self._timeline.frames_at(times))

    def frames_at(self, times: np.ndarray, size: int | None = None, opened: Opened | None = None) -> Frames:
        pictures, shown = self.decode(times, PictureMaker(self.path, self.pixel_aspect, size), opened)
        return Frames(np.stack(pictures), shown)

    def decode(self, times: np.ndarray, keep: Keep[T], opened: Opened | None) -> tuple[list[T], np.ndarray]:
        """What `keep` makes of the frame on screen at each time, and when that frame appeared."""
        timeline, kept = self._timeline, None
        frames = timeline.frames_at(times)
        if opened and timeline.stamps_identify_frames:
            with contextlib.suppress(av.FFmpegError):  # Some containers cannot be rewound.
                opened[0].seek(int(timeline.stamps[0]), stream=opened[1])
                kept = decode_by_stamp(*opened, timeline, frames, keep)
        if kept is None and timeline.stamps_identify_frames:
            with open_video(self.path) as again:
                kept = decode_by_stamp(*again, timeline, frames, keep)
        if kept is None:
            kept, decodable = decode_by_count(self.path, timeline, frames, keep)
            if decodable is not timeline:  # the count was off, so choose again among the frames that exist
                frames = decodable.frames_at(times)
                kept, timeline = decode_by_count(self.path, timeline, frames, keep)[0], decodable
        return [kept[frame] for frame in frames.tolist()], timeline.times_of(frames)
