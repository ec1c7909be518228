"""What captioning gives."""

from dataclasses import dataclass
from pathlib import Path

from mams_patches.data.segments import Span


@dataclass(frozen=True)
class Caption:
    text: str
    video: Path | None
    """None for an array."""
    module: str
    frames: list[int]
    """The frames that were read, counted from 0 among those that were sampled."""
    times: list[float] | None
    """When they appear, in seconds. None for a model that reads features."""
    significance: list[float] | None
    """A score for each sampled frame. Like the next two, it is None for a baseline."""
    score: float | None = None
    threshold: float | None = None
    start: float | None = None
    """Where a segment starts, in seconds. Like `end`, it is None for a whole video."""
    end: float | None = None

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Made:
    """A caption, and how far it takes its video."""

    name: str
    caption: Caption
    span: Span | None
    """A whole video has one too, but features have none."""
    progress: float
    """The share of the video that is captioned with it; exactly 1 with the last segment."""


@dataclass(frozen=True)
class Skipped:
    """A video that cannot be read, or not to its end."""

    name: str
    reason: str
