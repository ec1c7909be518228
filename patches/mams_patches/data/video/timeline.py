"""When each frame is shown, worked out from the packets without decoding them. Headers are not believed."""

from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import av
import numpy as np
from av.container import InputContainer

from mams_patches.data.video.container import BadVideo
from mams_patches.data.video.truncation import is_truncated

_FALLBACK_FPS = 25
_MAX_REORDER = 64  # no codec holds a frame back for this many others
_STEP_SAMPLE = 1000


@dataclass(frozen=True)
class Timeline:
    """Frames are numbered in display order, and packets in file order."""

    stamps: np.ndarray  # [frames], rising, in ticks
    tick: float  # seconds
    last_length: float  # of the last frame, in ticks
    keyframes: np.ndarray  # [keyframes, 2]: packet number and stamp
    stamps_identify_frames: bool  # if not, a frame can only be found by counting from the first
    hidden_packets: frozenset[int]  # decoded but not shown: trimmed by an edit list, or before the first keyframe
    first_packet: tuple[int | None, int]  # its place in the file and its size, by which a rewind is checked

    @property
    def duration(self) -> float:
        return float(self.stamps[-1] - self.stamps[0] + self.last_length) * self.tick

    def times_of(self, frames: np.ndarray) -> np.ndarray:
        return (self.stamps[frames] - self.stamps[0]) * self.tick

    def frames_at(self, times: np.ndarray) -> np.ndarray:
        """The frame on screen at each time."""
        # Containers round to milliseconds, so a time on the edge between two frames needs a nudge to the later.
        nudge = min(0.0015, 0.1 * self.duration / len(self.stamps))
        ticks = np.floor((times + nudge) / self.tick).astype(np.int64) + self.stamps[0]
        return np.maximum(np.searchsorted(self.stamps, ticks, side="right") - 1, 0)

    def keyframe_packet(self, frame: int) -> int:
        """The packet from which decoding reaches this frame soonest."""
        earlier = self.keyframes[self.keyframes[:, 1] <= self.stamps[frame], 0]
        return int(earlier[-1]) if len(earlier) else 0


def packets_of(container: InputContainer, stream: av.VideoStream) -> Iterator[tuple[int, av.Packet]]:
    is_avi = container.format.name == "avi"
    for number, packet in enumerate(packet for packet in container.demux(stream) if packet.size):
        if is_avi:  # it stores no pts, and FFmpeg's guess is off wherever a frame was dropped
            packet.pts = packet.dts
        yield number, packet


def scan(path: Path, container: InputContainer, stream: av.VideoStream) -> Timeline:
    stamps, keyframes = array("q"), array("q")
    hidden: set[int] = set()
    unstamped = guessed = cut = False
    last_dts: int | None = None
    latest: int | None = None
    last_length = 0
    first_reset = 0  # the number of frames before the clock first goes back, if it does
    first_packet: tuple[int | None, int] = (None, 0)
    for number, packet in packets_of(container, stream):
        if number == 0:
            first_packet = packet.pos, packet.size
        pts, dts, cut = packet.pts, packet.dts, packet.is_corrupt
        stamp = dts if pts is None else pts
        unstamped, guessed = unstamped or stamp is None, guessed or pts is None
        if dts is not None:
            if last_dts is not None and dts < last_dts:
                first_reset = first_reset or len(stamps)
            last_dts = dts
        stamp = stamp or 0
        if packet.is_keyframe:
            if not keyframes:
                hidden.update(range(number))
                del stamps[:]
            keyframes.extend((number, stamp))
        if packet.is_discard:
            hidden.add(number)
            continue
        stamps.append(stamp)
        if latest is None or stamp >= latest:
            latest, last_length = stamp, packet.duration or 0
    if cut or is_truncated(path):
        raise BadVideo(path, "is truncated", "Fetch it again or leave it out.")
    if not stamps:
        raise BadVideo(path, "has no frames")
    tick = float(stream.time_base or 1)
    nominal_step = 1 / float(stream.guessed_rate or _FALLBACK_FPS)
    may_reorder = stream.codec_context.has_b_frames

    shown = np.frombuffer(stamps, dtype=np.int64)
    reordered = bool((shown[1:] < shown[:-1]).any())
    backwards = first_reset > 0 or bool((shown[_MAX_REORDER:] < shown[:-_MAX_REORDER]).any())
    steps: np.ndarray = np.diff(np.unique(shown[: min(_STEP_SAMPLE, first_reset or _STEP_SAMPLE)]))
    shown.sort()
    step = float(np.median(steps)) if len(steps) else nominal_step / tick
    keys = np.frombuffer(keyframes, dtype=np.int64).reshape(-1, 2)
    if unstamped or backwards or (len(shown) > 1 and shown[0] == shown[-1]):
        # The clock is of no use, so the frames are spaced evenly.
        seconds = nominal_step if unstamped else step * tick
        return Timeline(
            np.arange(len(shown)) * 1000, seconds / 1000, 1000, keys, False, frozenset(hidden), first_packet
        )
    # AVI stamps packets in file order even where the codec shows them in another.
    identify = not guessed and (reordered or not may_reorder) and not (shown[1:] == shown[:-1]).any()
    return Timeline(
        shown, tick, last_length if last_length > 0 else step, keys, identify, frozenset(hidden), first_packet
    )
