"""The frames of a folder and of an animated picture, which Pillow reads."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import av
import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from mams_patches.data.video.container import BadVideo, Opened, check_frame_size
from mams_patches.data.video.images import frame_files
from mams_patches.data.video.pictures import NO_MARGINS
from mams_patches.data.video.timeline import DEFAULT_FPS, Keep, T, Timeline

_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "BMP", "TIFF")
_DAMAGE = (OSError, EOFError, SyntaxError, ValueError, RuntimeError, struct.error, Image.DecompressionBombError)
_TOO_BRIEF, _INSTEAD = 10, 100  # milliseconds; browsers show a frame of the first length or less for the second


class _Pictures:
    pixel_aspect, margins = 1.0, NO_MARGINS
    timeline: Timeline

    def decode(self, times: np.ndarray, keep: Keep[T], opened: Opened | None) -> tuple[list[T], np.ndarray]:
        frames = self.timeline.frames_at(times)
        wanted = sorted(set(frames.tolist()))
        kept = dict(zip(wanted, map(keep, self._read(wanted)), strict=True))
        return [kept[frame] for frame in frames.tolist()], self.timeline.times_of(frames)

    def _read(self, frames: list[int]) -> Iterator[av.VideoFrame]:
        raise NotImplementedError


class FolderSource(_Pictures):
    def __init__(self, path: Path) -> None:
        self._path, self._names = path, [file.name for file in frame_files(path)]
        self.timeline = Timeline.even(len(self._names), 1 / DEFAULT_FPS)

    def _read(self, frames: list[int]) -> Iterator[av.VideoFrame]:
        for frame in frames:
            with _open_picture(self._path / self._names[frame]) as picture:
                yield _as_shown(picture)


class AnimationSource(_Pictures):
    """One pass of the animation, however often it loops."""

    def __init__(self, path: Path) -> None:
        self._path, lengths = path, []
        with _open_picture(path) as picture:
            self._first = int(picture.info.get("default_image", False))  # APNG's still, for viewers that cannot animate
            for frame in range(self._first, getattr(picture, "n_frames", 1)):
                picture.seek(frame)
                picture.load()
                length = picture.info.get("duration", 0)
                lengths.append(round(1000 * (length if length > _TOO_BRIEF else _INSTEAD)))
        if not lengths:
            raise BadVideo(path, "has no frames")
        self.timeline = Timeline(np.cumsum([0, *lengths[:-1]]), 1e-6, lengths[-1])

    def _read(self, frames: list[int]) -> Iterator[av.VideoFrame]:
        with _open_picture(self._path) as picture:
            for frame in frames:
                picture.seek(self._first + frame)
                yield _as_shown(picture)


@contextmanager
def _open_picture(path: Path) -> Iterator[Image.Image]:
    """Pillow's errors inside the block become BadVideo too."""
    try:
        with Image.open(path, formats=_FORMATS) as picture:
            check_frame_size(path, *picture.size)
            yield picture
    except BadVideo:
        raise
    except _DAMAGE as error:
        cause = (
            "unknown format" if isinstance(error, UnidentifiedImageError) else getattr(error, "strerror", 0) or error
        )
        raise BadVideo(path, f"is damaged or not a picture ({cause})") from None


def _as_shown(picture: Image.Image) -> av.VideoFrame:
    """Upright, and on white where it is transparent, which is also how FFmpeg gives a GIF."""
    picture = ImageOps.exif_transpose(picture)
    if picture.mode.startswith("I;16"):  # Pillow would clip it at 255.
        picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return av.VideoFrame.from_ndarray(np.array(picture.convert("RGB")), format="rgb24")
