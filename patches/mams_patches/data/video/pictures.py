"""Turning decoded frames into RGB arrays as a player would show them."""

from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from mams_patches.data.video.colour import SWSCALE_KNOWS, to_rgb
from mams_patches.data.video.container import check_frame_size

_SMALLEST_INTERLACED = 16  # bwdif needs a few rows and columns of each plane


class Margins(NamedTuple):
    """The stored pixels that are cut off at each edge."""

    left: int
    top: int
    right: int
    bottom: int


NO_MARGINS = Margins(0, 0, 0, 0)


class PictureMaker:
    """The first frame sets the orientation and, without `size`, the shape, since a stream may change size midway."""

    def __init__(
        self, path: Path, pixel_aspect: float, margins: Margins, size: int | None, squash: bool = False
    ) -> None:
        """A picture of `size` is the centre of the frame, or with `squash` all of it."""
        self._path, self._pixel_aspect, self._size, self._squash = path, pixel_aspect, size, squash
        self._margins = margins
        self._reformatter = VideoReformatter()
        self._first: tuple[int, int, np.ndarray] | None = None

    def start_with(self, frame: av.VideoFrame) -> None:
        self._first = *self._shown_size(frame), _display_matrix(frame)

    def _shown_size(self, frame: av.VideoFrame) -> tuple[int, int]:
        width, height, _, _ = self._aperture(frame)
        return max(1, round(width * self._pixel_aspect)), height

    def _aperture(self, frame: av.VideoFrame) -> tuple[int, int, int, int]:
        """The width, height, left and top of the part that is shown."""
        left, top, right, bottom = self._margins
        width, height = frame.width - left - right, frame.height - top - bottom
        fits = min(self._margins) >= 0 and min(width, height) > 0
        return (width, height, left, top) if fits else (frame.width, frame.height, 0, 0)

    def _filters(self, frame: av.VideoFrame) -> list[tuple[str, str]]:
        filters = []
        if frame.interlaced_frame and min(frame.width, frame.height) >= _SMALLEST_INTERLACED:
            filters.append(("bwdif", "mode=send_frame"))
        if (aperture := self._aperture(frame))[:2] != (frame.width, frame.height):
            if aperture[2] % 2 and not frame.format.is_rgb:  # crop would cut a shared chroma sample in two
                filters.append(("format", "yuv444p16le"))
            filters.append(("crop", ":".join(map(str, aperture)) + ":exact=1"))
        return filters

    def __call__(self, frame: av.VideoFrame) -> np.ndarray:
        width, height = self._shown_size(frame)
        if self._first is None:
            self.start_with(frame)
        assert self._first is not None
        if self._size is None:
            width, height, _ = self._first
        elif self._squash:
            width = height = self._size
        else:
            scale = self._size / min(width, height)
            width, height = round(width * scale), round(height * scale)
        check_frame_size(self._path, width, height)
        if filters := self._filters(frame):
            frame = _filtered(frame, filters)
        pixels = to_rgb(self._reformatter, frame, width, height)
        pixels = _oriented(pixels, self._first[2])
        if self._size is not None:
            top, left = ((side - self._size) // 2 for side in pixels.shape[:2])
            pixels = pixels[top : top + self._size, left : left + self._size]
        return pixels.copy()


def _filtered(frame: av.VideoFrame, filters: list[tuple[str, str]]) -> av.VideoFrame:
    graph = av.filter.Graph()
    graph.threads = 1
    source = f"video_size={frame.width}x{frame.height}:pix_fmt={frame.format.name}:time_base=1/1"
    known = frame.colorspace in SWSCALE_KNOWS
    source += f":colorspace={frame.colorspace if known else 'bt709'}:range={frame.color_range}"
    if not known:  # The graph may call on swscale, so the frame passes through under another name.
        filters = [("setparams", "colorspace=bt709"), *filters]
    graph.link_nodes(*(graph.add(*each) for each in [("buffer", source), *filters, ("buffersink", None)])).configure()
    # bwdif waits for a second frame, and then fills out the first one's earlier field from that field alone.
    graph.vpush(frame)
    graph.vpush(frame)
    result = graph.vpull()
    if not known:
        result.colorspace = frame.colorspace
    return result


def _display_matrix(frame: av.VideoFrame) -> np.ndarray:
    """The 2 x 2 matrix that takes a stored pixel's row vector (x, y) to the screen."""
    data = frame.side_data.get("DISPLAYMATRIX")
    return np.eye(2) if data is None else np.frombuffer(bytes(data), dtype=np.int32).reshape(3, 3)[:2, :2]


def _oriented(pixels: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    if abs(matrix[0, 1]) > abs(matrix[0, 0]):
        pixels, matrix = pixels.swapaxes(0, 1), matrix[::-1]
    return pixels[:: -1 if matrix[1, 1] < 0 else 1, :: -1 if matrix[0, 0] < 0 else 1]
