"""Quicker forms of a transformer's plain layers, on upstream's own weights. They are for inference."""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.weak import WeakTensorKeyDictionary

from mams_patches.hooks import Hooks
from mams_patches.models.int8 import Int8Linear

fixed_weights_precision: ContextVar[str | None] = ContextVar("fixed_weights_precision", default=None)
"""Set while a loaded model captions. Only then are copies of weights kept, as an optimiser changes them unseen."""

_HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")
_FEW_TOKENS = 512  # For fewer, putting a weight into the kernel's order is much of a product's time.
_packed, _quantized = WeakTensorKeyDictionary(), WeakTensorKeyDictionary()


def linear(tokens: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """In fp32 on an x86 CPU this is oneDNN's, which beats torch's BLAS. `weight` may be a convolution's of size 1."""
    is_plain = tokens.is_cpu and weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    if not (_HAS_ONEDNN and is_plain) or torch.is_grad_enabled():
        return functional.linear(tokens, weight.flatten(1), bias)
    ready = weight.flatten(1)
    if fixed_weights_precision.get() and tokens.shape[:-1].numel() < _FEW_TOKENS:
        if weight not in _packed:
            _packed[weight] = torch.ops.mkldnn._reorder_linear_weight(ready)
        ready = _packed[weight]
    result: Tensor = torch.ops.mkldnn._linear_pointwise(tokens, ready, bias, "none", [], "")
    return result


def encoder_linear(tokens: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`linear`, or its 8-bit form under `--precision int8`."""
    if fixed_weights_precision.get() != "int8":
        return linear(tokens, weight, bias)
    if weight not in _quantized:
        _quantized[weight] = Int8Linear(weight, bias)
    result: Tensor = _quantized[weight](tokens)
    return result


def use_quick_layers(hooks: Hooks, model: nn.Module, product: Callable[..., Tensor] = linear) -> None:
    """Also gives torch's own kernels to the GELUs and layer norms that upstream spells out."""
    for layer in model.modules():
        members = vars(layer)
        if isinstance(layer, nn.Linear):
            hooks.set(members, "forward", functools.partial(product, weight=layer.weight, bias=layer.bias))
        elif "variance_epsilon" in members:
            hooks.set(members, "forward", functools.partial(_layer_norm, layer))
        elif getattr(members.get("intermediate_act_fn"), "__name__", None) == "gelu":
            hooks.set(members, "intermediate_act_fn", functional.gelu)


def _layer_norm(layer: Any, tokens: Tensor) -> Tensor:
    weight = layer.weight
    return functional.layer_norm(tokens.to(weight.dtype), weight.shape, weight, layer.bias, layer.variance_epsilon)
