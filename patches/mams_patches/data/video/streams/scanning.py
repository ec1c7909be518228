"""When each frame is shown and where it lies, worked out from the packets alone. Headers are not believed."""

from array import array
from dataclasses import dataclass
from pathlib import Path

import av
import numpy as np
from av.container import InputContainer

from mams_patches.data.video.container import BadVideo
from mams_patches.data.video.streams.clock import Clock
from mams_patches.data.video.streams.packets import Landmarks, mark_of, packets_of
from mams_patches.data.video.streams.truncation import is_truncated
from mams_patches.data.video.timeline import DEFAULT_FPS, Timeline

_MAX_REORDER = 64  # no codec holds a frame back for this many others
_STEP_SAMPLE = 1000
_LANDMARK_SPACING = 8  # packets; in some codecs every frame is a keyframe


@dataclass(frozen=True)
class Index:
    """Frames are numbered in display order, and packets in file order."""

    timeline: Timeline
    packets: np.ndarray | None  # [frames], each one's packet; None where only decoding can tell
    keyframes: np.ndarray  # [keyframes, 2]: packet, and the first frame that can be decoded from it
    hidden: frozenset[int]  # packets that are not shown: trimmed by an edit list, or before the first keyframe
    landmarks: Landmarks

    def keyframe_packet(self, frame: int) -> int:
        """The packet from which decoding reaches this frame soonest."""
        earlier = self.keyframes[self.keyframes[:, 1] <= frame, 0]
        return int(earlier[-1]) if len(earlier) else 0


def scan(path: Path, container: InputContainer, stream: av.VideoStream) -> Index:
    stamps, keyframes = array("q"), array("q")
    hidden: set[int] = set()
    unstamped = guessed = cut = False
    last_dts: int | None = None
    latest: int | None = None
    last_length = 0
    first_reset = 0  # the number of frames before the clock first goes back, if it does
    marked: list[int] = []
    marks, seek_stamps = [], []
    for number, packet in enumerate(packets_of(container, stream)):
        pts, dts, cut, is_keyframe = packet.pts, packet.dts, packet.is_corrupt, packet.is_keyframe
        stamp = dts if pts is None else pts
        unstamped, guessed = unstamped or stamp is None, guessed or pts is None
        if dts is not None:
            if last_dts is not None and dts < last_dts:
                first_reset = first_reset or len(stamps)
            last_dts = dts
        stamp = stamp or 0
        if number == 0 or (is_keyframe and packet.pos is not None and number >= marked[-1] + _LANDMARK_SPACING):
            marked.append(number)
            marks.append(mark_of(packet))
            seek_stamps.append(stamp if dts is None else dts)
        if is_keyframe:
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
    nominal_step = 1 / float(stream.guessed_rate or DEFAULT_FPS)
    may_reorder = stream.codec_context.has_b_frames

    stored = np.frombuffer(stamps, dtype=np.int64)
    reordered = bool((stored[1:] < stored[:-1]).any())
    backwards = first_reset > 0 or bool((stored[_MAX_REORDER:] < stored[:-_MAX_REORDER]).any())
    steps: np.ndarray = np.diff(np.unique(stored[: min(_STEP_SAMPLE, first_reset or _STEP_SAMPLE)]))
    step = float(np.median(steps)) if len(steps) else nominal_step / tick
    order = stored.argsort(kind="stable")
    shown, packets, clock = stored[order], None, Clock(path, container, tick)
    keys = np.frombuffer(keyframes, dtype=np.int64).reshape(-1, 2)
    keys[:, 1] = np.searchsorted(shown, keys[:, 1])
    if unstamped or backwards or (len(shown) > 1 and shown[0] == shown[-1]):
        # The clock is of no use, so the frames are spaced evenly.
        seconds = nominal_step if unstamped else step * tick
        timeline = Timeline.even(len(shown), seconds, clock.lead(stream.start_time))
    else:
        last = last_length if last_length > 0 else step
        timeline = Timeline(clock.without_jumps(shown, step), tick, last, clock.lead(int(shown[0])))
        # AVI stamps packets in file order even where the codec shows them in another.
        if not guessed and (reordered or not may_reorder) and not (shown[1:] == shown[:-1]).any():
            packets = np.delete(np.arange(number + 1), list(hidden))[order]
    return Index(timeline, packets, keys, frozenset(hidden), Landmarks(np.array(marked), marks, seek_stamps))
