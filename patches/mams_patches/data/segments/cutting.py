"""Which part of a video is captioned, and in which segments."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from numbers import Real
from typing import Literal

from mams_patches.data.segments.reel import Reel
from mams_patches.data.segments.shots import changes, shot_ends
from mams_patches.errors import UserError

Span = tuple[float, float]
LEAST, MOST = 1.0, 30.0
_SHORTEST = 0.1


@dataclass(frozen=True)
class Cutting:
    """All in seconds. The two lengths bound a scene."""

    segments: Literal["scenes"] | float | None = None
    start: float | None = None
    end: float | None = None
    min_length: float | None = None
    max_length: float | None = None

    def __post_init__(self) -> None:
        if self.segments != "scenes":
            _check_seconds("--segments must be scenes, or", self.segments, _SHORTEST)
            if self.min_length is not None or self.max_length is not None:
                raise UserError("--min-length and --max-length bound a scene; add --segments scenes, or leave them out")
        _check_seconds("--start must be", self.start, 0)
        _check_seconds("--end must be", self.end, 0)
        _check_seconds("--min-length must be", self.min_length, _SHORTEST)
        _check_seconds("--max-length must be", self.max_length, 2 * _SHORTEST)
        if self.end is not None and self.end <= (self.start or 0):
            raise UserError(f"--end {self.end:g} is not after the start at {self.start or 0:g} s; give a later time")
        least, most = self._lengths
        if most < 2 * least:
            raise UserError(f"--max-length must be at least twice --min-length, so {2 * least:g} or more")

    @property
    def is_whole(self) -> bool:
        return self.segments is None and self.start is None and self.end is None

    @property
    def _lengths(self) -> tuple[float, float]:
        """One that is left out makes room for the other."""
        least = self.min_length or min(LEAST, (self.max_length or MOST) / 2)
        return least, self.max_length or max(MOST, 2 * least)

    def extent(self, reel: Reel) -> Span:
        """The part that the segments cover, to the millisecond."""
        start, end = (round(float(time), 3) for time in reel.video.segment(self.start, self.end))
        return start, max(end, round(start + 0.001, 3))

    def spans(self, reel: Reel, reached: float | None = None) -> Iterator[Span]:
        """Segments without gap or overlap; with `reached`, those after the one that ends there."""
        first, end = self.extent(reel)
        start = first if reached is None else reached
        if self.segments is None:
            ends = iter([end])
        elif self.segments == "scenes":
            ends = shot_ends(changes(reel, start, end), start, end, *self._lengths)
        else:
            ends = (time for time in _even_ends(first, end, self.segments) if time > start)
        return itertools.pairwise(itertools.chain([start], ends))


def _even_ends(start: float, end: float, length: float) -> Iterator[float]:
    """A short rest joins the segment before it."""
    count = math.floor((end - start - min(LEAST, length / 2)) / length)
    yield from (round(start + length * number, 3) for number in range(1, count + 1))
    yield end


def _check_seconds(rule: str, value: object, least: float) -> None:
    if value is not None and (
        isinstance(value, bool) or not isinstance(value, Real) or not least <= float(value) < math.inf
    ):
        raise UserError(f"{rule} a number of seconds from {least:g} up, not {value!r}")
