"""Two ways to decode chosen frames: a quick one by timestamp, and a sure one by counting."""

from collections import deque
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import av
import numpy as np
from av.container import InputContainer

from mams_patches.data.video.container import BadVideo, open_video
from mams_patches.data.video.timeline import Timeline, packets_of

T = TypeVar("T")
Keep = Callable[[av.VideoFrame], T]
"""Makes what is kept of a wanted frame."""


def decode_by_stamp(
    container: InputContainer, stream: av.VideoStream, timeline: Timeline, frames: np.ndarray, keep: Keep[T]
) -> dict[int, T] | None:
    """Decode only from the keyframe before each wanted frame. None if a frame does not come out as stamped.

    Packets are skipped, not sought: reading them is cheap, and seeking is inexact in many containers.
    """
    wanted = deque((frame, timeline.keyframe_packet(frame)) for frame in sorted(set(frames.tolist())))
    pictures: dict[int, T] = {}
    decoder = stream.codec_context

    def keep_wanted(packet: av.Packet | None) -> None:
        for decoded in decoder.decode(packet):
            if wanted and decoded.pts == timeline.stamps[wanted[0][0]] and not decoded.is_corrupt:
                pictures[wanted.popleft()[0]] = keep(decoded)

    following = 0
    try:
        for number, packet in packets_of(container, stream):
            if number == 0 and (packet.pos, packet.size) != timeline.first_packet:
                return None
            if number < wanted[0][1]:
                continue
            if number != following and decoder.is_open:
                decoder.flush_buffers()
            following = number + 1
            keep_wanted(packet)
            if not wanted:
                return pictures
        keep_wanted(None)
    except av.FFmpegError:
        return None
    return None if wanted else pictures


def decode_by_count(path: Path, timeline: Timeline, frames: np.ndarray, keep: Keep[T]) -> tuple[dict[int, T], Timeline]:
    """Decode the whole file. Also returns the timeline without the packets that turned out to hold no frame."""
    wanted, count = set(frames.tolist()), 0
    pictures: dict[int, T] = {}
    fruitful = np.zeros(len(timeline.stamps), dtype=bool)
    with open_video(path) as (container, stream):
        decoder = stream.codec_context

        def keep_wanted(packet: av.Packet | None) -> None:
            nonlocal count
            for decoded in decoder.decode(packet):
                if decoded.pts is None or not 0 <= decoded.pts < len(fruitful) or fruitful[decoded.pts]:
                    continue
                fruitful[decoded.pts] = True
                if count in wanted:
                    pictures[count] = keep(decoded)
                count += 1

        first_keyframe = timeline.keyframes[0, 0] if len(timeline.keyframes) else 0
        shown = 0
        for number, packet in packets_of(container, stream):
            if number < first_keyframe:
                continue
            # The decoder hands a packet's pts on to its frame, which tells where each frame came from.
            hidden = number in timeline.hidden_packets
            packet.pts, shown = (-1, shown) if hidden else (shown, shown + 1)
            keep_wanted(packet)
        keep_wanted(None)
    if count == 0:
        raise BadVideo(path, "has no frame that can be decoded")
    if count == len(fruitful):
        return pictures, timeline
    stamps = timeline.stamps[fruitful]
    last_length = timeline.last_length + float(timeline.stamps[-1] - stamps[-1])
    return pictures, replace(timeline, stamps=stamps, last_length=last_length)
