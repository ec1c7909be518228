"""The little of decord that upstreams call, on our video reader. decord has no release since 2021 and no Arm wheel."""

from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace

import torch

from mams_patches.data.video import Video
from mams_patches.errors import UserError
from mams_patches.hooks import Hooks


class VideoReader:
    def __init__(self, path: str) -> None:
        self._video = Video(Path(path))

    def __len__(self) -> int:
        return len(self._video.frame_times)

    def get_avg_fps(self) -> float:
        start, end = self._video.segment(None, None)
        return len(self) / (end - start)

    def get_batch(self, indices: Sequence[int]) -> torch.Tensor:
        """uint8 [len(indices), H, W, 3]."""
        return torch.from_numpy(self._video.frames_at(self._video.frame_times[list(indices)]).pixels)


def provide_decord(hooks: Hooks) -> None:
    """Also where decord is installed, so that every command sees the same pixels and the same errors."""
    hooks.provide_unused("decord", VideoReader=VideoReader, bridge=SimpleNamespace(set_bridge=_set_bridge))


def _set_bridge(name: str) -> None:
    if name != "torch":
        raise UserError(f"the stand-in for decord gives torch tensors only; use set_bridge('torch'), not {name!r}")
