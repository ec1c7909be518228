"""A video that is opened and indexed once, however many segments are read from it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import numpy as np

from mams_patches.data.manifest import Clip
from mams_patches.data.video import Frames, Sample, Video
from mams_patches.data.video.container import Opened
from mams_patches.data.video.reader import _open
from mams_patches.data.video.timeline import Keep, T

HeldT = TypeVar("HeldT", Frames, Sample)


class Reel:
    def __init__(self, path: Path, opened: Opened | None) -> None:
        self.video, self._opened = Video(path, opened), opened

    def decode(self, times: np.ndarray, keep: Keep[T]) -> tuple[list[T], np.ndarray]:
        return self.video.decode(times, keep, self._flushed())

    def frames_at(self, times: np.ndarray, size: int | None) -> Frames:
        return self.video.frames_at(times, size, self._flushed())

    def sample(self, count: int, start: float | None, end: float | None) -> Sample:
        """What `sample_frames` gives."""
        decoded, times = self.decode(self.video.middles(count, start, end), lambda frame: frame)
        times, firsts = np.unique(times, return_index=True)
        return Sample(self.video, [decoded[index] for index in firsts], times, self.video.segment(start, end))

    def _flushed(self) -> Opened | None:
        if self._opened and self._opened[1].codec_context.is_open:
            self._opened[1].codec_context.flush_buffers()
        return self._opened


@contextmanager
def open_reel(path: Path) -> Iterator[Reel]:
    with _open(path) as opened:
        yield Reel(path, opened)


@dataclass(frozen=True)
class Decoded(Clip):
    """A clip with its frames, so that a captioner needs neither the file nor the frame cache."""

    frames: Frames | Sample | None = None

    # Arrays can be neither compared nor hashed.
    def __eq__(self, other: object) -> bool:
        return self is other

    def __hash__(self) -> int:
        return id(self)


def held(clip: Clip, kind: type[HeldT]) -> HeldT | None:
    """The clip's frames, if it has them in that form."""
    return clip.frames if isinstance(clip, Decoded) and isinstance(clip.frames, kind) else None
