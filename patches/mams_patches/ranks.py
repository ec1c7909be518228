"""This process's place among the ranks, its device, and the process group."""

import atexit
import functools
import logging
import os
import socket
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from torch import distributed
from torch.utils.data import DataLoader

from mams_patches.errors import UserError
from mams_patches.hooks import Hooks

log = logging.getLogger(__name__)
T = TypeVar("T")
PCI_DEVICES = Path("/sys/bus/pci/devices")
_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"
_NO_GPU_WANTED = ("", "-1", "NoDevFiles")  # The last is Slurm's.


def rank() -> int:
    return distributed.get_rank() if distributed.is_initialized() else int(os.environ.get("RANK", 0))


def world_size() -> int:
    return distributed.get_world_size() if distributed.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))


def local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", 0))


def device() -> torch.device:
    return torch.device("cuda", local_rank()) if torch.cuda.is_available() else torch.device("cpu")


def gpu_fault() -> str | None:
    """Why torch cannot use the NVIDIA GPU that this machine has, and the cure. The bus lists one without a driver."""
    if torch.cuda.is_available() or os.environ.get("CUDA_VISIBLE_DEVICES") in _NO_GPU_WANTED:
        return None
    cards = (vendor.parent for vendor in PCI_DEVICES.glob("*/vendor") if vendor.read_text().strip() == _NVIDIA)
    if not any((card / "class").read_text().startswith(_DISPLAY_CLASS) for card in cards):
        return None
    try:
        torch.cuda.init()
    except (RuntimeError, AssertionError) as error:  # The second comes from a torch that was built without CUDA.
        cause = str(error).strip().partition("\n")[0].partition(". ")[0]
        return (
            f"torch cannot use this machine's NVIDIA GPU ({cause}); "
            "check nvidia-smi and torch's build, or set CUDA_VISIBLE_DEVICES=-1 to choose the CPU"
        )
    return None


@functools.cache
def warn_of_gpu_fault() -> None:
    if fault := gpu_fault():
        log.warning("warning: running on the CPU, because %s", fault)


def check_gpu_for_paper_size() -> None:
    if fault := gpu_fault():
        raise UserError(f"the paper size is meant for a GPU, but {fault}")
    if not torch.cuda.is_available():
        log.warning("warning: no GPU, so the paper size trains on the CPU")


def derived_seed(*numbers: int) -> int:
    return int(np.random.SeedSequence([len(numbers), *(number % 2**32 for number in numbers)]).generate_state(1)[0])


def gather(value: T) -> list[T]:
    """Every rank's `value`, on every rank. It is a barrier too."""
    if world_size() == 1:
        return [value]
    values: list[Any] = [None] * world_size()
    distributed.all_gather_object(values, value)
    return values


def keep_gloo_on_loopback(environment: Any) -> None:
    """gloo otherwise listens wherever the host name points, and fails where it points nowhere."""
    for _, interface in socket.if_nameindex():
        if interface in ("lo", "lo0"):
            environment.setdefault("GLOO_SOCKET_IFNAME", interface)


def start_process_group() -> None:
    """Join the launcher's ranks, or form a group of one without a launcher. NCCL on GPUs, else gloo."""
    if distributed.is_initialized():
        return
    backend = "gloo"
    if torch.cuda.is_available():
        torch.cuda.set_device(device())
        backend = "nccl"
    if int(os.environ.get("LOCAL_WORLD_SIZE", os.environ.get("LOCAL_SIZE", 1))) == world_size():
        keep_gloo_on_loopback(os.environ)
    meeting: dict[str, Any] = {}
    if path := os.environ.get("MAMS_RENDEZVOUS"):
        meeting = {"store": distributed.FileStore(path, world_size()), "rank": rank(), "world_size": world_size()}
    elif "MASTER_ADDR" not in os.environ or "RANK" not in os.environ:
        meeting = {"store": distributed.HashStore(), "rank": 0, "world_size": 1}
    # The others wait while the first rank calibrates, or runs upstream's evaluation; NCCL allows ten minutes.
    distributed.init_process_group(backend, timeout=timedelta(hours=2), **meeting)
    atexit.register(lambda: distributed.destroy_process_group() if distributed.is_initialized() else None)


def run_on_any_device(hooks: Hooks) -> None:
    """Let a script that assumes a launcher, NCCL, GPUs and forked workers start without them."""

    def start(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        with Hooks() as unhooked:
            unhooked.replace(distributed, "init_process_group", original)
            start_process_group()

    def without_device_ids(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        original(*args, **{**kwargs, "device_ids": None, "output_device": None})

    def with_forked_workers(original: Callable[..., None], loader: Any, *args: Any, **kwargs: Any) -> None:
        """A spawned worker has neither the hooks nor upstream's modules. macOS and Python 3.14 do not fork unasked."""
        original(loader, *args, **kwargs)
        if loader.num_workers and loader.multiprocessing_context is None and hasattr(os, "fork"):
            loader.multiprocessing_context = "fork"

    warn_of_gpu_fault()
    hooks.wrap(distributed, "init_process_group", start)
    hooks.wrap(DataLoader, "__init__", with_forked_workers)
    if not torch.cuda.is_available():
        hooks.replace(torch.cuda, "set_device", lambda device: None)
        hooks.wrap(torch.nn.parallel.DistributedDataParallel, "__init__", without_device_ids)
