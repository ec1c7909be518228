"""Two ways to decode chosen frames: a quick one from their keyframes, and a sure one by counting.

The decoder hands a packet's pts on to its frame. Both put the packet's number there, to tell where a frame came from.
"""

from array import array
from collections import deque
from dataclasses import replace
from pathlib import Path

import av
import numpy as np

from mams_patches.data.video.container import BadVideo, Opened, open_video
from mams_patches.data.video.streams.packets import Numbered, packets_of
from mams_patches.data.video.streams.scanning import Index
from mams_patches.data.video.timeline import Keep, T

_WORTH_A_SEEK = 64  # packets; fewer are quicker read and skipped
_OVERDUE = 256  # packets; a frame that has not come out by then never will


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
