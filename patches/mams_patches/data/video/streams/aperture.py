"""The borders that a container tells players to cut off. FFmpeg reads them, but PyAV does not hand them on."""

import struct
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

import av
from av.container import InputContainer

from mams_patches.data.video.pictures import NO_MARGINS, Margins
from mams_patches.data.video.streams.truncation import element_header

Span = tuple[int, int]  # where the content of a box or an element starts and ends
Children = Callable[[BinaryIO, Span], Iterator[tuple[bytes, Span]]]

_SAMPLE_TABLE_HEADER, _SAMPLE_ENTRY_HEADER = 8, 78
_SEGMENT, _CLUSTER, _TRACKS = b"\x18\x53\x80\x67", b"\x1f\x43\xb6\x75", b"\x16\x54\xae\x6b"
_TRACK, _VIDEO = b"\xae", b"\xe0"
_CROPS = (b"\x54\xcc", b"\x54\xbb", b"\x54\xdd", b"\x54\xaa")  # in the order of Margins


def margins_of(path: Path, container: InputContainer, stream: av.VideoStream) -> Margins:
    formats = container.format.name.split(",")
    if "mov" not in formats and "matroska" not in formats:
        return NO_MARGINS
    with path.open("rb") as file:
        read = _clean_aperture if "mov" in formats else _pixel_crop
        try:
            return read(file, (0, container.size or 0), stream)
        except (struct.error, ZeroDivisionError, IndexError):  # A player ignores a crop that makes no sense.
            return NO_MARGINS


def _clean_aperture(file: BinaryIO, whole: Span, stream: av.VideoStream) -> Margins:
    for track in _find(_boxes, file, whole, b"moov", b"trak"):
        header = _read(file, next(_find(_boxes, file, track, b"tkhd"), (0, 0)), 24)
        if struct.unpack_from(">I", header, 20 if header[0] else 12)[0] != stream.id:
            continue
        for start, end in _find(_boxes, file, track, b"mdia", b"minf", b"stbl", b"stsd"):
            for _, entry in _boxes(file, (start + _SAMPLE_TABLE_HEADER, end)):
                for aperture in _find(_boxes, file, (entry[0] + _SAMPLE_ENTRY_HEADER, entry[1]), b"clap"):
                    parts = struct.unpack(">4IiIiI", _read(file, aperture, 32))
                    width, height, right, down = (parts[n] / parts[n + 1] for n in range(0, 8, 2))
                    spare_x, spare_y = stream.width - round(width), stream.height - round(height)
                    left, top = int(spare_x / 2 + right), int(spare_y / 2 + down)  # from the centre
                    return Margins(left, top, spare_x - left, spare_y - top)
    return NO_MARGINS


def _pixel_crop(file: BinaryIO, whole: Span, stream: av.VideoStream) -> Margins:
    tracks = list(_find(_elements, file, whole, _SEGMENT, _TRACKS, _TRACK, _VIDEO))
    track = tracks[[each.index for each in stream.container.streams.video].index(stream.index)]
    sizes = {name: int.from_bytes(_read(file, span, 8)) for name, span in _elements(file, track) if name in _CROPS}
    return Margins(*(sizes.get(name, 0) for name in _CROPS))


def _find(children: Children, file: BinaryIO, parent: Span, name: bytes, *deeper: bytes) -> Iterator[Span]:
    for found, span in children(file, parent):
        if found == name:
            yield from _find(children, file, span, *deeper) if deeper else [span]


def _read(file: BinaryIO, span: Span, most: int) -> bytes:
    file.seek(span[0])
    return file.read(max(0, min(span[1] - span[0], most)))


def _boxes(file: BinaryIO, parent: Span) -> Iterator[tuple[bytes, Span]]:
    position, end = parent
    while len(header := _read(file, (position, end), 16)) >= 8:
        length, name, skip = int.from_bytes(header[:4]) or end - position, header[4:8], 8
        if length == 1:
            length, skip = int.from_bytes(header[8:]), 16
        if length < skip or name == b"moof":  # only fragments of the picture follow
            return
        yield name, (position + skip, min(position + length, end))
        position = min(position + length, end)


def _elements(file: BinaryIO, parent: Span) -> Iterator[tuple[bytes, Span]]:
    position, end = parent
    while position < end and not (header := _read(file, (position, end), 12)).startswith(_CLUSTER):
        name, skip, length = element_header(header)
        start = position + skip
        position = end if length is None else min(start + length, end)
        yield name, (start, position)
