"""Telling a file that was cut short from one whose header merely counts too many frames.

FFmpeg reads either to its last whole frame without complaint. The byte sizes in the container tell them apart.
"""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

_MATROSKA_SEGMENT = b"\x18\x53\x80\x67"
_TRANSPORT_PACKET_SIZES = (188, 192, 204)


def is_truncated(path: Path) -> bool:
    size = path.stat().st_size
    with path.open("rb") as file:
        head = file.read(1024)
        if head[4:8] in (b"ftyp", b"moov", b"mdat", b"wide", b"free"):
            return any(end > size for end in _mp4_box_ends(file, size))
        if head.startswith(b"RIFF"):
            return any(end > size for end in _riff_chunk_ends(file))
        if head.startswith(b"\x1a\x45\xdf\xa3"):
            return _matroska_is_truncated(file, size)
    for length in _TRANSPORT_PACKET_SIZES:
        if head[4 if length == 192 else 0 :: length][:5] == b"GGGGG":
            return size % length != 0
    return False


def _mp4_box_ends(file: BinaryIO, size: int) -> Iterator[int]:
    position = 0
    while position + 16 <= size:
        file.seek(position)
        length, kind, long_length = struct.unpack(">I4sQ", file.read(16))
        length = long_length if length == 1 else length
        if length < 8:  # 0 means "to the end of the file"
            return
        position += length
        if kind in (b"mdat", b"moov", b"moof"):  # some phones append bytes that are no box at all
            yield position


def _riff_chunk_ends(file: BinaryIO) -> Iterator[int]:
    position = file.seek(0)
    while len(header := file.read(8)) == 8 and header.startswith(b"RIFF"):
        length = int.from_bytes(header[4:], "little")
        if length in (0, 0xFFFFFFFF):  # written to a pipe
            return
        yield position + 8 + length
        position = file.seek(position + 8 + length + length % 2)


def _matroska_is_truncated(file: BinaryIO, size: int) -> bool:
    position, end = 0, size
    while position < end:
        file.seek(position)
        try:
            name, skip, length = element_header(file.read(12))
        except IndexError:
            return True
        position += skip
        if length is None:  # a live recording: its children follow
            continue
        if position + length > size:
            return True
        if name == _MATROSKA_SEGMENT:
            end = position + length
        else:
            position += length
    return position > end


def element_header(header: bytes) -> tuple[bytes, int, int | None]:
    """A Matroska element's name, the size of its header, and its length if known. IndexError if it is no element."""
    # The place of the first set bit gives the width of the name, and then of the length.
    name_width = 9 - header[0].bit_length()
    if name_width > 4:
        raise IndexError(name_width)
    length_width = 9 - header[name_width].bit_length()
    unknown = (1 << 7 * length_width) - 1
    length = int.from_bytes(header[name_width : name_width + length_width]) & unknown
    return header[:name_width], name_width + length_width, None if length == unknown else length
