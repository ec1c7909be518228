"""Stand-ins for packages that the upstreams import. Each does the real job or raises when used."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from mams_patches.data.video import Video
from mams_patches.errors import UserError
from mams_patches.hooks import Hooks, is_installed
from mams_patches.models.hub import model_file
from mams_patches.training.engines.native import data_parallel
from mams_patches.training.trainer import ModelProxy, OptimizerProxy


def initialize(model: nn.Module, optimizer: Any, enabled: bool = True, opt_level: str = "O1") -> tuple[nn.Module, Any]:
    if enabled and opt_level != "O0" and not isinstance(optimizer, OptimizerProxy):
        raise UserError(f"apex {opt_level} is not available here; use --mams-precision for mixed precision")
    return model, optimizer


@contextmanager
def scale_loss(loss: Tensor, optimizer: Any, delay_unscale: bool = False) -> Iterator[Tensor]:
    """fp32 needs no scale, and an engine applies its own in `backward`."""
    yield loss


def master_params(optimizer: Any) -> list[Tensor]:
    """What the loop may clip: nothing under an engine, whose gradients may be scaled or sharded."""
    if isinstance(optimizer, OptimizerProxy):
        return []
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def distributed_data_parallel(model: nn.Module, delay_allreduce: bool = False) -> nn.Module:
    return model if isinstance(model, ModelProxy) else data_parallel(model)


def provide_apex(hooks: Hooks) -> None:
    """Make `apex.amp` and `apex.parallel` importable, whatever is installed. `apex.optimizers` stays an ImportError.

    A loop that holds the trainer's proxies leaves casting, scaling and clipping to the engine, which imports the real
    apex where there is one. So close these hooks before the engine is made, and keep the names the script imported.
    """
    hooks.provide("apex")
    hooks.provide_unused("apex.amp", initialize=initialize, scale_loss=scale_loss, master_params=master_params)
    hooks.provide_unused("apex.parallel", DistributedDataParallel=distributed_data_parallel)


class VideoReader:
    """The little of decord that upstreams call. decord has no release since 2021 and no Arm wheel."""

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


def provide_download_clients(hooks: Hooks) -> None:
    """For upstreams that fetch BERT through an old Hugging Face `file_utils`, which downloads from S3."""
    for package in ("boto3", "botocore", "requests"):
        if not is_installed(package):
            hooks.provide_unused(package)
            if package == "botocore":
                hooks.provide_unused("botocore.exceptions", ClientError=ConnectionError)


def refuse_downloads(hooks: Hooks, file_utils: ModuleType) -> None:
    def refuse(url: str, cache_dir: object = None) -> NoReturn:
        raise UserError(f"upstream's code would download {url}; download it yourself and give its folder")

    hooks.replace(file_utils, "get_from_cache", refuse)


def bert_file(source: str, name: str) -> Path:
    is_old_hub_name = source.startswith("bert-") and not Path(source).exists()
    return model_file(f"google-bert/{source}" if is_old_hub_name else source, name)


def bert_weights(source: str) -> Path:
    is_pickled = (Path(source) / "pytorch_model.bin").is_file()
    return bert_file(source, "pytorch_model.bin" if is_pickled else "model.safetensors")
