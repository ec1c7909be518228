"""Where a model captions, and in which number format."""

import logging
import platform
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from mams_patches import ranks
from mams_patches.errors import UserError
from mams_patches.models.cached_search.layers import fixed_weights_precision
from mams_patches.models.options import Precision

log = logging.getLogger(__name__)
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def choose_device(name: str) -> torch.device:
    if name == "auto":
        ranks.warn_of_gpu_fault()
        return ranks.device()
    try:
        torch.zeros(1, device=name).item()
    except (RuntimeError, AssertionError, ImportError) as error:  # torch raises each, for one device or another.
        cause = str(error).partition("\n")[0].partition(". ")[0]
        raise UserError(f"the device {name!r} cannot be used ({cause}); try cpu, cuda, cuda:N or mps") from None
    return torch.device(name)


def choose_precision(name: Precision, device: torch.device) -> Precision:
    """`auto` is the fastest that the hardware has."""
    if name == "auto":
        return "int8" if device.type == "cpu" and _cpu_has_int8() else native_precision(device)
    if name == "int8" and device.type != "cpu":
        raise UserError(f"int8 runs on a CPU only; on {device} choose bf16, fp16 or fp32")
    if name == "int8" and not _cpu_has_int8():
        log.warning("warning: this CPU lacks AVX-512 VNNI, so int8 may be much slower than fp32")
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


def native_precision(device: torch.device) -> Precision:
    """The narrowest floats that the hardware computes with, and does not merely emulate."""
    if device.type == "cpu":
        on_arm = platform.machine() == "aarch64" and torch.ops.mkldnn._is_mkldnn_bf16_supported()
        return "bf16" if on_arm or torch.cpu._is_avx512_bf16_supported() else "fp32"
    return "bf16" if device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"


def float_type(precision: str, device: torch.device) -> torch.dtype:
    """Under int8, that of everything but the encoder's linear layers."""
    return DTYPES[native_precision(device) if precision == "int8" else precision]


def _cpu_has_int8() -> bool:
    """Without these instructions, torch does not hand an int8 product to oneDNN."""
    return bool(torch.cpu._is_vnni_supported())
