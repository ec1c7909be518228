"""What a caller gives as videos, as clips."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

from mams_patches.data.manifest import Clip
from mams_patches.data.video import find_videos, write_video
from mams_patches.data.video.finding import PassedOver
from mams_patches.errors import UserError

Video = str | os.PathLike[str] | npt.NDArray[Any]


def is_one_video(given: object) -> bool:
    return isinstance(given, str | os.PathLike) or hasattr(given, "__array__")


def file_clips(paths: Iterable[Path], passed: PassedOver | None = None) -> list[Clip]:
    """A clip for each video in `paths`, which are files or folders, and for each .npy file of features."""
    clips = []
    for given in paths:
        # Some shells leave the ~ of `make caption VIDEO=~/clip.mp4` as it is.
        path = given if given.exists() else Path(os.path.expanduser(given))  # noqa: PTH111
        if path.suffix == ".npy":
            clips.append(Clip(str(path), None, (), features=path.absolute()))
        else:
            for video in find_videos([path], passed):
                named = video.resolve() if video.name == ".." else video.absolute()  # A sidecar needs a name.
                clips.append(Clip(str(video), None, (), video=named))
    return clips


def array_clip(given: object, stem: Path, fps: float) -> Clip:
    """Frames are stored without loss, so that every backbone samples them as it does a file."""
    array = np.asarray(given)
    if array.ndim == 2 and array.dtype.kind == "f":
        np.save(stem.with_suffix(".npy"), array)
        return Clip(stem.name, None, (), features=stem.with_suffix(".npy"))
    if array.dtype != np.uint8 or array.ndim != 4 or array.shape[3] != 3 or array.size == 0:
        raise UserError(
            "a video is a path, or one uint8 RGB array of [frames, height, width, 3], "
            f"not {type(given).__name__} of {array.dtype} {list(array.shape)}"
        )
    if not 0.01 <= fps <= 1000:
        raise UserError(f"fps must be from 0.01 to 1000, not {fps}")
    write_video(stem.with_suffix(".mkv"), array, fps)
    return Clip(stem.name, None, (), video=stem.with_suffix(".mkv"))
