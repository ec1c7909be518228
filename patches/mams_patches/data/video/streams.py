"""A video file's stream: when each frame is shown, where it lies, and how to decode it."""

import contextlib
import itertools
from array import array
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TypeVar

import av
import numpy as np
from av.container import InputContainer

from mams_patches.data.video.container import BadVideo, Opened, is_truncated, margins_of, open_video

DEFAULT_FPS = 25  # for frames that have no clock, as in FFmpeg

T = TypeVar("T")
Keep = Callable[[av.VideoFrame], T]
"""Makes what is kept of a wanted frame."""

Numbered = Iterator[tuple[int, av.Packet]]
Mark = tuple[int | None, int, int | None]

# These have no index, and a clock that may jump or be absent.
_SOUGHT_BY_BYTE = {"mpegts", "mpeg", "h264", "hevc", "mpegvideo"}
_SEEK_ATTEMPTS = 3

# In any other container a gap between two frames is a picture that stands still.
_MAY_JUMP = {"mpegts", "mpeg"}
_SHORTEST_JUMP = 10.0  # seconds, as in FFmpeg
_SHORTEST_JUMP_IN_FRAMES = 10  # for a time-lapse
_SHORTEST_LEAD = 0.25  # seconds; encoders' delays put most files' sound and picture a little apart

_MAX_REORDER = 64  # no codec holds a frame back for this many others
_STEP_SAMPLE = 1000
_LANDMARK_SPACING = 8  # packets; in some codecs every frame is a keyframe

_WORTH_A_SEEK = 64  # packets; fewer are quicker read and skipped
_OVERDUE = 256  # packets; a frame that has not come out by then never will


@dataclass(frozen=True)
class Timeline:
    """When each frame is shown, on the clock that a player displays. Frames are numbered in display order."""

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


def packets_of(container: InputContainer, stream: av.VideoStream) -> Iterator[av.Packet]:
    is_avi = container.format.name == "avi"
    for packet in container.demux(stream):
        if packet.size:
            if is_avi:  # it stores no pts, and FFmpeg's guess is off wherever a frame was dropped
                packet.pts = packet.dts
            yield packet


def mark_of(packet: av.Packet) -> Mark:
    """What a packet is known by after a seek."""
    return packet.pos, packet.size, packet.pts


@dataclass(frozen=True)
class Landmarks:
    """Packets to seek to. Seeking is inexact in many containers, so a seek counts once a known packet turns up."""

    numbers: np.ndarray  # rising from 0
    marks: list[Mark]
    stamps: list[int]

    def before(self, number: int) -> int:
        """Which landmark is the last one up to that packet."""
        return int(np.searchsorted(self.numbers, number, side="right")) - 1

    def seek(self, container: InputContainer, stream: av.VideoStream, number: int) -> Numbered | None:
        """The packets from the last landmark up to `number`. None if it is not found."""
        goal = self.before(number)
        mark, by_byte = self.marks[goal], container.format.name in _SOUGHT_BY_BYTE
        for aim in range(goal, max(goal - _SEEK_ATTEMPTS, -1), -1):
            with contextlib.suppress(av.FFmpegError):  # Some containers cannot seek.
                if by_byte:
                    container.seek(self.marks[aim][0] or 0, unsupported_byte_offset=True)
                else:
                    container.seek(self.stamps[aim], stream=stream)
                for packet in (packets := packets_of(container, stream)):
                    if mark_of(packet) == mark:
                        return enumerate(itertools.chain([packet], packets), int(self.numbers[goal]))
                    if mark[0] is None or (packet.pos or 0) > mark[0]:
                        break
        return None


@dataclass
class Clock:
    """Sets the picture's clock by the sound's, as a player does."""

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
    """When each frame is shown and where it lies, worked out from the packets alone. Headers are not believed."""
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


def decode_from_keyframes(
    opened: Opened, index: Index, frames: np.ndarray, keep: Keep[T], *, at_start: bool, seek: bool = True
) -> dict[int, T] | None:
    """None if a frame does not come out of its packet. `at_start` says that the file is newly opened."""
    assert index.packets is not None
    wanted = deque(
        (frame, index.keyframe_packet(frame), index.packets[frame]) for frame in sorted(set(frames.tolist()))
    )
    pictures: dict[int, T] = {}
    decoder, landmarks = opened[1].codec_context, index.landmarks

    def keep_wanted(packet: av.Packet | None) -> None:
        for decoded in decoder.decode(packet):
            if wanted and decoded.pts == wanted[0][2] and not decoded.is_corrupt:
                pictures[wanted.popleft()[0]] = keep(decoded)

    following = 0
    packets: Numbered | None = enumerate(packets_of(*opened)) if at_start else landmarks.seek(*opened, wanted[0][1])
    try:
        while wanted and packets is not None:
            number, packet = next(packets, (0, None))
            keyframe = wanted[0][1]
            if packet is None or number > wanted[0][2] + _OVERDUE:
                keep_wanted(None)
                break
            if number >= keyframe:
                if number != following and decoder.is_open:
                    decoder.flush_buffers()
                following, packet.pts = number + 1, number
                keep_wanted(packet)
            elif seek and number + _WORTH_A_SEEK < keyframe and number < landmarks.numbers[landmarks.before(keyframe)]:
                packets = landmarks.seek(*opened, keyframe)
    except av.FFmpegError:
        return None
    return None if wanted else pictures


def decode_by_count(path: Path, index: Index, frames: np.ndarray, keep: Keep[T]) -> tuple[dict[int, T], Index]:
    """Decode the whole file. Also returns an index of the frames that came out, and of the packet of each."""
    wanted, pictures = set(frames.tolist()), {}
    first = int(index.keyframes[0, 0]) if len(index.keyframes) else 0
    keyframes, packets = array("q", (first, 0)), array("q")
    fruitful = bytearray(len(index.timeline.stamps) + len(index.hidden))  # for each packet
    with open_video(path) as (container, stream):
        decoder = stream.codec_context

        def keep_wanted(packet: av.Packet | None) -> None:
            for decoded in decoder.decode(packet):
                if decoded.pts is None or not 0 <= decoded.pts < len(fruitful) or fruitful[decoded.pts]:
                    continue
                frame, fruitful[decoded.pts] = len(packets), True
                packets.append(decoded.pts)
                if decoded.key_frame:
                    keyframes.extend((decoded.pts, frame))
                if frame in wanted:
                    pictures[frame] = keep(decoded)

        for number, packet in enumerate(packets_of(container, stream)):
            if number >= first:
                packet.pts = -1 if number in index.hidden else number
                keep_wanted(packet)
        keep_wanted(None)
    if not packets:
        raise BadVideo(path, "has no frame that can be decoded")
    timeline, keys = index.timeline, np.array(keyframes).reshape(-1, 2)
    keys = keys[np.isin(keys[:, 0], index.keyframes[:, 0])]  # those on which the container and the decoder agree
    if len(packets) != len(timeline.stamps):
        stamps = timeline.stamps[np.delete(np.frombuffer(fruitful, bool), list(index.hidden))]
        timeline = replace(
            timeline, stamps=stamps, last_length=timeline.last_length + float(timeline.stamps[-1] - stamps[-1])
        )
    return pictures, replace(index, timeline=timeline, packets=np.array(packets), keyframes=keys)


class StreamDecoder:
    """Decodes chosen frames in one of two ways: a quick one from their keyframes, and a sure one by counting.

    FFmpeg hands a packet's pts on to its frame. Both put the packet's number there, to tell where a frame came from.
    """

    def __init__(self, path: Path, opened: Opened) -> None:
        self._path = path
        self._scanned = scan(path, *opened)
        self._counted: Index | None = None  # once the whole file has had to be decoded
        self.timeline = self._scanned.timeline
        self.pixel_aspect = float(opened[1].sample_aspect_ratio or 1)
        self.margins = margins_of(path, *opened)

    def decode(self, times: np.ndarray, keep: Keep[T], opened: Opened | None) -> tuple[list[T], np.ndarray]:
        index = self._scanned
        kept = self._from_keyframes(index, times, keep, opened)
        if kept is None and self._counted is None:
            kept, index = decode_by_count(self._path, index, self.timeline.frames_at(times), keep)
            self._counted = index
            if index.timeline is not self.timeline:  # the count was off, so choose again among the frames that exist
                kept = None
        if kept is None:
            assert self._counted is not None
            index = self._counted
            kept = self._from_keyframes(index, times, keep, opened)
        frames = index.timeline.frames_at(times)
        if kept is None:
            kept = decode_by_count(self._path, self._scanned, frames, keep)[0]
        return [kept[frame] for frame in frames.tolist()], index.timeline.times_of(frames)

    def _from_keyframes(
        self, index: Index, times: np.ndarray, keep: Keep[T], opened: Opened | None
    ) -> dict[int, T] | None:
        if index.packets is None:
            return None
        frames = index.timeline.frames_at(times)
        if opened is None:
            with open_video(self._path) as own:
                kept = decode_from_keyframes(own, index, frames, keep, at_start=True)
        else:
            kept = decode_from_keyframes(opened, index, frames, keep, at_start=False)
        if kept is None:
            with open_video(self._path) as again:
                return decode_from_keyframes(again, index, frames, keep, at_start=True, seek=False)
        return kept
