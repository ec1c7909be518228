"""A stream's packets, numbered in file order, and seeking to one of them."""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import av
import numpy as np
from av.container import InputContainer

Numbered = Iterator[tuple[int, av.Packet]]
Mark = tuple[int | None, int, int | None]

# These have no index, and a clock that may jump or be absent.
_SOUGHT_BY_BYTE = {"mpegts", "mpeg", "h264", "hevc", "mpegvideo"}
_SEEK_ATTEMPTS = 3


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
