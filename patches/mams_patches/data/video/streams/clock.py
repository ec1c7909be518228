"""Setting the picture's clock by the sound's, as a player does."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from av.container import InputContainer

from mams_patches.data.video.container import open_video

# In any other container a gap between two frames is a picture that stands still.
_MAY_JUMP = {"mpegts", "mpeg"}
_SHORTEST_JUMP = 10.0  # seconds, as in FFmpeg
_SHORTEST_JUMP_IN_FRAMES = 10  # for a time-lapse
_SHORTEST_LEAD = 0.25  # seconds; encoders' delays put most files' sound and picture a little apart


@dataclass
class Clock:
    path: Path
    container: InputContainer
    tick: float  # of the picture's stamps, in seconds

    def lead(self, first_stamp: int | None) -> float:
        """For how many seconds the sound plays before the picture starts."""
        sounds = self.container.streams.audio
        starts = [
            float(each.start_time * each.time_base) for each in sounds if each.start_time is not None and each.time_base
        ]
        if first_stamp is None or not starts:
            return 0.0
        sound, picture = min(starts), first_stamp * self.tick
        return 0.0 if picture - sound < _SHORTEST_LEAD or self._jumps(sound, picture) else picture - sound

    def without_jumps(self, stamps: np.ndarray, step: float) -> np.ndarray:
        """The rising `stamps`, with each jump of the clock shortened to the usual `step`."""
        if self.container.format.name not in _MAY_JUMP:
            return stamps
        gaps = np.diff(stamps, prepend=stamps[0])
        for after in np.flatnonzero(gaps > _SHORTEST_JUMP_IN_FRAMES * step):
            if self._jumps(stamps[after - 1] * self.tick, stamps[after] * self.tick):
                gaps[after] = round(step)
        return stamps[0] + gaps.cumsum()

    def _jumps(self, start: float, end: float) -> bool:
        """Time that the sound plays through has really passed."""
        if self.container.format.name not in _MAY_JUMP or end - start <= _SHORTEST_JUMP:
            return False
        return not (np.abs(self._sound_times - (start + end) / 2) < (end - start) / 4).any()

    @cached_property
    def _sound_times(self) -> np.ndarray:
        if not self.container.streams.audio:
            return np.empty(0)
        with open_video(self.path) as (again, _):
            packets = again.demux(again.streams.audio)
            return np.fromiter((each.pts * each.time_base for each in packets if each.pts is not None), float)
