"""The one video reader: frames evenly spaced in time."""

import contextlib
import threading
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import av
import numpy as np

from mams_patches.data.video.container import BadVideo, Identity, Opened, identity_of, open_video
from mams_patches.data.video.image_sources import AnimationSource, FolderSource
from mams_patches.data.video.images import is_animation
from mams_patches.data.video.pictures import PictureMaker
from mams_patches.data.video.streams import StreamSource
from mams_patches.data.video.timeline import Keep, T

Source = StreamSource | FolderSource | AnimationSource

# Each segment of a long video opens it again. A short one is scanned afresh, so that it cannot push a long one out.
_REMEMBERED_VIDEOS, _REMEMBERED_FROM_FRAMES = 16, 250
_remembered: dict[tuple[Path, Identity], Source] = {}  # the one used last comes last
_remembering = threading.Lock()


@dataclass(frozen=True)
class Frames:
    pixels: np.ndarray  # uint8 [count, height, width, 3], RGB
    times: np.ndarray  # [count], when each frame appears, in seconds on a player's clock


@dataclass(frozen=True)
class Sample:
    """Distinct frames that are decoded, and become pixels only when they are asked for."""

    video: "Video"
    decoded: list[av.VideoFrame]
    times: np.ndarray
    segment: tuple[float, float]

    def pixels(self, indices: Iterable[int], size: int | None = None) -> np.ndarray:
        """`size` squashes each whole frame to size x size."""
        make_picture = self.video.picture_maker(size, squash=True)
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
    with _open(Path(path)) as opened:
        video = Video(path, opened)
        return video.frames_at(video.middles(count, start, end), size, opened)


def sample_frames(path: Path, count: int, *, start: float | None = None, end: float | None = None) -> Sample:
    """The frames of `read_frames`, each once: a very short or still video gives fewer than `count`."""
    with _open(Path(path)) as opened:
        video = Video(path, opened)
        decoded, times = video.decode(video.middles(count, start, end), lambda frame: frame, opened)
    times, firsts = np.unique(times, return_index=True)
    return Sample(video, [decoded[index] for index in firsts], times, video.segment(start, end))


class Video:
    """A file or a folder of frames, whose times are known. It holds no open file and no pictures.

    A caller that has the file open passes it as `opened`, and it is not opened again.
    """

    def __init__(self, path: Path, opened: Opened | None = None) -> None:
        self.path = Path(path)
        with contextlib.nullcontext(opened) if opened else _open(self.path) as file:
            self._source = _source_of(self.path, file)
        self._timeline, self.pixel_aspect = self._source.timeline, self._source.pixel_aspect

    @property
    def duration(self) -> float:
        return self._timeline.duration

    @property
    def frame_times(self) -> np.ndarray:
        """When each frame appears, in seconds. The first is at 0, even where the sound starts before it."""
        return self._timeline.times_of(np.arange(len(self._timeline.stamps)))

    def segment(self, start: float | None, end: float | None) -> tuple[float, float]:
        """The part of [start, end] that the video covers. Without `start`, it starts with the picture."""
        if start is None and (end is None or end > self._timeline.lead):
            start = self._timeline.lead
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
        pictures, shown = self.decode(times, self.picture_maker(size), opened)
        return Frames(np.stack(pictures), shown)

    def decode(self, times: np.ndarray, keep: Keep[T], opened: Opened | None) -> tuple[list[T], np.ndarray]:
        """What `keep` makes of the frame on screen at each time, and when that frame appeared."""
        return self._source.decode(times, keep, opened)

    def picture_maker(self, size: int | None, squash: bool = False) -> PictureMaker:
        return PictureMaker(self.path, self.pixel_aspect, self._source.margins, size, squash)


def _open(path: Path) -> contextlib.AbstractContextManager[Opened | None]:
    """None for what Pillow reads."""
    return contextlib.nullcontext() if path.is_dir() or is_animation(path) else open_video(path)


def _source_of(path: Path, opened: Opened | None) -> Source:
    key = path, identity_of(path)
    source = _remembered.get(key)
    if source is None:
        source = StreamSource(path, opened) if opened else (FolderSource if path.is_dir() else AnimationSource)(path)
    if len(source.timeline.stamps) >= _REMEMBERED_FROM_FRAMES:
        with _remembering:
            _remembered[key] = _remembered.pop(key, source)
            if len(_remembered) > _REMEMBERED_VIDEOS:
                del _remembered[next(iter(_remembered))]
    return source
