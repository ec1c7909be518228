"""Where a model runs, and in which number format."""

import functools
import logging
import os
import platform
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from pathlib import Path

import torch
from torch import Tensor, nn

from mams_patches.errors import UserError
from mams_patches.models.kernels import cpu_has_int8
from mams_patches.models.options import Precision

log = logging.getLogger(__name__)
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
PCI_DEVICES = Path("/sys/bus/pci/devices")
_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"
_NO_GPU_WANTED = ("", "-1", "NoDevFiles")  # The last is Slurm's.
fixed_weights_precision: ContextVar[str | None] = ContextVar("fixed_weights_precision", default=None)
"""Set while a loaded model captions. Only then are copies of weights kept, as an optimiser changes them unseen."""


def choose_device(name: str) -> torch.device:
    """One that has run a kernel. `auto` passes over a GPU that this build of torch cannot use."""
    if name == "auto":
        warn_of_gpu_fault()
        name = str(_usual_device())
    try:
        (result := torch.ones(1, device=name) + 1).item()
    except (RuntimeError, AssertionError, ImportError) as error:  # torch raises each, for one device or another.
        if "no kernel image" in str(error) and (fault := _missing_kernels(torch.device(name))):
            raise UserError(f"{fault}, or give --device cpu") from None
        cause = str(error).partition("\n")[0].partition(". ")[0]
        raise UserError(f"the device {name!r} cannot be used ({cause}); try cpu, cuda, cuda:N or mps") from None
    return result.device


def _usual_device() -> torch.device:
    return _own_gpu() if torch.cuda.is_available() and not _missing_kernels(_own_gpu()) else torch.device("cpu")


def _own_gpu() -> torch.device:
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))


def _missing_kernels(gpu: torch.device) -> str | None:
    from mams_patches import ranks  # A caption on a CPU needs none of it.

    return ranks.missing_kernels(gpu)


def gpu_fault() -> str | None:
    """Why torch cannot use the NVIDIA GPU that this machine has, and the cure. The bus lists one without a driver."""
    if torch.cuda.is_available():
        fault = _missing_kernels(_own_gpu())
        return fault and f"{fault}, or set CUDA_VISIBLE_DEVICES=-1 to choose the CPU"
    if os.environ.get("CUDA_VISIBLE_DEVICES") in _NO_GPU_WANTED:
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
    if _usual_device().type == "cpu":
        log.warning("warning: no GPU, so the paper size trains on the CPU")


def choose_precision(name: Precision, device: torch.device) -> Precision:
    """`auto` is the fastest that the hardware has."""
    if name == "auto":
        return "int8" if device.type == "cpu" and cpu_has_int8() else native_precision(device)
    if name == "int8" and device.type != "cpu":
        raise UserError(f"int8 runs on a CPU only; on {device} choose bf16, fp16 or fp32")
    return name


def run_precision(asked: str, trained: str, device: torch.device) -> str:
    """For a trained model. On a CUDA GPU `auto` is what it trained in, with tf32 for fp32; elsewhere it is fp32."""
    if asked != "auto":
        return choose_precision("int8", device) if asked == "int8" else asked
    if device.type != "cuda":
        return "fp32"
    # Activations that were trained in bf16 or fp32 can overflow in fp16.
    return trained if trained in ("fp16", native_precision(device)) else "tf32"


@contextmanager
def computing_in(precision: str, device: torch.device) -> Iterator[None]:
    """Autocast for bf16 and fp16. Under any precision but fp32, a GPU's remaining fp32 products use TF32.

    It is for a model that trains no more: the fast paths keep copies of its weights.
    """
    with ExitStack() as stack:
        if precision != "fp32" and device.type == "cuda":
            matmul = torch.backends.cuda.matmul
            # torch 2.9 added the first switch, and refuses to read the second once a caller has set that one.
            name, on = ("fp32_precision", "tf32") if hasattr(matmul, "fp32_precision") else ("allow_tf32", True)
            stack.callback(setattr, matmul, name, getattr(matmul, name))
            setattr(matmul, name, on)
        if precision in ("bf16", "fp16"):
            stack.enter_context(torch.autocast(device.type, DTYPES[precision]))
        stack.callback(fixed_weights_precision.reset, fixed_weights_precision.set(precision))
        yield


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """For text, whose length changes at every step. torch prefers cuDNN's kernel on an H100 or a B200.

    It is compiled anew for each length (pytorch#155958), and on a B200 it garbles the words of a model with fewer than
    eight key heads, such as SmolVLM or Qwen, without an error (pytorch#193893).
    """
    before = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(before)


def overflow_error(dtype: torch.dtype) -> UserError:
    if dtype == torch.float16:
        return UserError("the model's numbers overflow in fp16; choose --precision bf16 or fp32")
    return UserError("the model gives scores that are not numbers; try --precision fp32, or replace its weights")


def refusing_overflow(head: nn.Module) -> AbstractContextManager[object]:
    """For a search that is not ours, whose logits come from `head`. It reads the device at every step."""

    def check(module: nn.Module, inputs: object, logits: Tensor) -> None:
        if _has_overflowed(logits):
            raise overflow_error(logits.dtype)

    return head.register_forward_hook(check)


def _has_overflowed(scores: Tensor) -> Tensor:
    return (scores.isnan() | scores.isposinf()).any()


@contextmanager
def watching_for_overflow(model: nn.Module) -> Iterator[Callable[[Tensor, Tensor], Tensor]]:
    """A logits processor for transformers' `generate`, which would write one token over and over."""
    overflows: list[Tensor] = []

    def watch(ids: Tensor, scores: Tensor) -> Tensor:
        overflows.append(_has_overflowed(scores))
        return scores

    yield watch
    if torch.stack(overflows).any():
        weight = next(model.parameters())
        is_cast = torch.is_autocast_enabled(weight.device.type)
        raise overflow_error(torch.get_autocast_dtype(weight.device.type) if is_cast else weight.dtype)


def training_precision(on_a_cpu: str = "fp32") -> str:
    """What a recipe of ours trains in on this machine. The weights stay in fp32, and an fp16 loss is scaled."""
    return on_a_cpu if (device := _usual_device()).type == "cpu" else native_precision(device)


def native_precision(device: torch.device) -> Precision:
    """The narrowest floats that the hardware computes with, and does not merely emulate."""
    if device.type == "cpu":
        on_arm = platform.machine() == "aarch64" and torch.ops.mkldnn._is_mkldnn_bf16_supported()
        return "bf16" if on_arm or torch.cpu._is_avx512_bf16_supported() else "fp32"
    if device.type != "cuda":
        return "fp16"
    with torch.cuda.device(-1 if device.index is None else device.index):  # -1 keeps the current one.
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"


def float_type(precision: str, device: torch.device) -> torch.dtype:
    """Under int8, that of everything but the encoder's linear layers."""
    return DTYPES[native_precision(device) if precision == "int8" else precision]
