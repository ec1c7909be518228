"""When each frame is shown, on the clock that a player displays."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import av
import numpy as np

DEFAULT_FPS = 25  # for frames that have no clock, as in FFmpeg

T = TypeVar("T")
Keep = Callable[[av.VideoFrame], T]
"""Makes what is kept of a wanted frame."""


@dataclass(frozen=True)
class Timeline:
    """Frames are numbered in display order."""

    stamps: np.ndarray  # [frames], rising, in ticks
    tick: float  # seconds
    last_length: float  # of the last frame, in ticks
    lead: float = 0.0  # seconds of sound before the picture starts, for which the first frame stands

    @classmethod
    def even(cls, count: int, seconds: float, lead: float = 0.0) -> "Timeline":
        """`count` frames that last `seconds` each."""
        return cls(np.arange(count) * 1000, seconds / 1000, 1000, lead)

    @property
    def duration(self) -> float:
        return self.lead + float(self.stamps[-1] - self.stamps[0] + self.last_length) * self.tick

    def times_of(self, frames: np.ndarray) -> np.ndarray:
        return (self.stamps[frames] - self.stamps[0]) * self.tick + self.lead * (frames > 0)

    def frames_at(self, times: np.ndarray) -> np.ndarray:
        """The frame on screen at each time."""
        # Containers round to milliseconds, so a time on the edge between two frames needs a nudge to the later.
        nudge = min(0.0015, 0.1 * (self.duration - self.lead) / len(self.stamps))
        ticks = np.floor((times - self.lead + nudge) / self.tick).astype(np.int64) + self.stamps[0]
        return np.maximum(np.searchsorted(self.stamps, ticks, side="right") - 1, 0)
