"""The part of NVIDIA's apex that upstream loops call, on torch.

A loop that holds the trainer's proxies leaves casting, scaling and clipping to the engine, which imports the real
apex where there is one. So close these hooks before the engine is made, and keep the names that the script imported.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from mams_patches.errors import UserError
from mams_patches.hooks import Hooks
from mams_patches.training.engines.native import data_parallel
from mams_patches.training.proxies import ModelProxy, OptimizerProxy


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
    """Make `apex.amp` and `apex.parallel` importable, whatever is installed. `apex.optimizers` stays an ImportError."""
    hooks.provide("apex")
    hooks.provide_unused("apex.amp", initialize=initialize, scale_loss=scale_loss, master_params=master_params)
    hooks.provide_unused("apex.parallel", DistributedDataParallel=distributed_data_parallel)
