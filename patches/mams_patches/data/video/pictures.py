"""Turning decoded frames into RGB arrays as a player would show them."""

from pathlib import Path

import av
import numpy as np
from av.video.reformatter import Interpolation, VideoReformatter

from mams_patches.data.video.container import check_frame_size


class PictureMaker:
    """The first frame sets the orientation and, without `size`, the shape, since a stream may change size midway."""

    def __init__(self, path: Path, pixel_aspect: float, size: int | None, squash: bool = False) -> None:
        """A picture of `size` is the centre of the frame, or with `squash` all of it."""
        self._path, self._pixel_aspect, self._size, self._squash = path, pixel_aspect, size, squash
        self._reformatter = VideoReformatter()
        self._first: tuple[int, int, np.ndarray] | None = None

    def start_with(self, frame: av.VideoFrame) -> None:
        self._first = *self._shown_size(frame), _display_matrix(frame)

    def _shown_size(self, frame: av.VideoFrame) -> tuple[int, int]:
        return max(1, round(frame.width * self._pixel_aspect)), frame.height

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
        pixels = self._reformatter.reformat(
            frame,
            width=width,
            height=height,
            format="rgb24",
            src_color_range=frame.color_range,
            interpolation=Interpolation.BICUBIC,
            threads=1,
        ).to_ndarray()
        pixels = _oriented(pixels, self._first[2])
        if self._size is not None:
            top, left = ((side - self._size) // 2 for side in pixels.shape[:2])
            pixels = pixels[top : top + self._size, left : left + self._size]
        return pixels.copy()


def _display_matrix(frame: av.VideoFrame) -> np.ndarray:
    """The 2 x 2 matrix that takes a stored pixel's row vector (x, y) to the screen."""
    data = frame.side_data.get("DISPLAYMATRIX")
    return np.eye(2) if data is None else np.frombuffer(bytes(data), dtype=np.int32).reshape(3, 3)[:2, :2]


def _oriented(pixels: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    if abs(matrix[0, 1]) > abs(matrix[0, 0]):
        pixels, matrix = pixels.swapaxes(0, 1), matrix[::-1]
    return pixels[:: -1 if matrix[1, 1] < 0 else 1, :: -1 if matrix[0, 0] < 0 else 1]
