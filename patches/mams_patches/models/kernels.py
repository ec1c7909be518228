"""A CPU's quicker forms of linear layers and attention, for inference."""

import functools
import logging
from collections.abc import Sequence

import torch
from torch import Tensor, nn

log = logging.getLogger(__name__)
_HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")
_LEVELS, _LEVELS_WITHOUT_VNNI = 127, 64
_BY_ROW, _TRAILER = "embedding_bag_byte_prepack", 8
_ROWS = 128
_TINY = 1e-12


def suits_onednn(tokens: Tensor, weight: Tensor) -> bool:
    is_plain = tokens.is_cpu and weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return _HAS_ONEDNN and is_plain and not torch.is_grad_enabled()


def float_linear(tokens: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """In fp32 on an x86 CPU this is oneDNN's, which beats torch's BLAS."""
    if not suits_onednn(tokens, weight):
        return nn.functional.linear(tokens, weight, bias)
    result: Tensor = torch.ops.mkldnn._linear_pointwise(tokens, weight, bias, "none", [], "")
    return result


def attends_by_head() -> bool:
    """On a CPU with bf16 and without AMX, torch's fused attention is no faster than in fp32. Plain products are."""
    return bool(torch.cpu._is_avx512_bf16_supported() and not torch.cpu._is_amx_tile_supported())


def attention_by_head(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Without a mask, from and to [B, H, N, d]. One head's scores stay in the cache."""
    heads = zip(*(each.flatten(0, 1) for each in (queries * queries.shape[-1] ** -0.5, keys, values)), strict=True)
    return torch.stack([(query @ key.T).softmax(-1) @ value for query, key, value in heads]).view(queries.shape)


def cpu_has_int8() -> bool:
    """Without these instructions, torch does not hand an int8 product to oneDNN."""
    return bool(torch.cpu._is_vnni_supported())


@functools.cache
def _warn_of_slow_int8() -> None:
    log.warning("warning: this CPU lacks AVX-512 VNNI, so int8 may be much slower than fp32")


class Int8Linear(nn.Module):
    """For an encoder on a CPU. Each token has its own scale, found as it passes.

    One scale for a whole frame is ruled by a few outlying tokens, and would tie a frame's result to its batch.
    """

    weight: Tensor
    scales: Tensor
    bias: Tensor

    @torch.no_grad()
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        if not cpu_has_int8():
            _warn_of_slow_int8()
        weight, scales = _quantized(weight.flatten(1).float())
        self.register_buffer("weight", weight)
        self.register_buffer("scales", scales.flatten())
        self.register_buffer("bias", torch.zeros(len(weight)) if bias is None else bias.float().clone())

    def forward(self, tokens: Tensor) -> Tensor:
        rows, scales = _quantized(tokens.flatten(0, -2).float())
        sums = torch._int_mm(rows, self.weight.T)
        # In place, because fresh memory of this size costs as much as the arithmetic.
        result = sums.view(torch.float32).copy_(sums).mul_(scales)
        torch.addcmul(self.bias, result, self.scales, out=result)
        return result.unflatten(0, tokens.shape[:-1]).to(tokens.dtype)


def has_packed_int8() -> bool:
    """Whether `PackedLinear` runs here, and beats fp32."""
    is_wide = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    has_ops = hasattr(torch.ops.onednn, "qlinear_pointwise") and hasattr(torch.ops.quantized, _BY_ROW)
    return is_wide and has_ops and bool(torch.backends.mkldnn.is_available())


class PackedLinear:
    """A frozen linear layer in int8, with its weights laid out once for oneDNN's kernels on an x86 CPU.

    Each token spans the 256 levels from its own least value to its greatest, so no other token changes its result.
    """

    def __init__(self, weights: Sequence[Tensor], bias: Tensor | None = None, levels: int | None = None) -> None:
        """The outputs of all `weights` stand side by side."""
        # A few rows at a time stay in the cache, and no copy of a large layer is made in floats.
        parts = [_weight_rows(part, levels or _weight_levels()) for each in weights for part in each.split(_ROWS)]
        rows, self.scales, self.sums = map(torch.cat, zip(*parts, strict=True))
        self.packed = torch.ops.onednn.qlinear_prepack(rows, None)
        self.zeros = torch.zeros(len(rows), dtype=torch.long)
        self.bias = torch.zeros(len(rows)) if bias is None else bias

    def __call__(self, tokens: Tensor) -> Tensor:
        """From fp32 [N, inputs] to fp32 [N, outputs]."""
        # One pass makes each row bytes, followed by its step and its least value. Those meet weights of zero.
        rows = getattr(torch.ops.quantized, _BY_ROW)(tokens)
        ranges = rows[:, -_TRAILER:].clone(memory_format=torch.contiguous_format).view(torch.float32)
        result: Tensor = torch.ops.onednn.qlinear_pointwise.default(
            rows, 1.0, 0, self.packed, self.scales, self.zeros, None, 1.0, 0, torch.float32, "none", [], ""
        )
        return torch.addcmul(self.bias, result, ranges[:, :1], out=result).addcmul_(ranges[:, 1:], self.sums)


def _weight_rows(weight: Tensor, levels: int) -> tuple[Tensor, Tensor, Tensor]:
    """The rows as int8 with a trailer of zeros, the scales that give them back, and each row's sum."""
    weight = weight.float()
    scales = torch.maximum(weight.amax(1), -weight.amin(1)).clamp_min(_TINY) / levels
    rounded = (weight * (1 / scales[:, None])).round_()
    return nn.functional.pad(rounded.to(torch.int8), (0, _TRAILER)), scales, rounded.sum(1) * scales


@functools.cache
def _weight_levels() -> int:
    """Without VNNI, two products are added in 16 bits, and saturate unless the weights give up a bit."""
    if not cpu_has_int8():
        return _LEVELS_WITHOUT_VNNI
    # oneDNN can be told to leave VNNI alone.
    tokens = torch.ones(64, 64).index_fill_(1, torch.tensor(0), 0)
    is_exact = torch.allclose(PackedLinear([torch.ones(64, 64)], levels=_LEVELS)(tokens), torch.tensor(63.0), rtol=1e-3)
    return _LEVELS if is_exact else _LEVELS_WITHOUT_VNNI


class _PackedModule(nn.Module):
    """`PackedLinear` in the place of an `nn.Linear`."""

    @torch.no_grad()
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.linear = PackedLinear([weight], None if bias is None else bias.float().clone())

    def forward(self, tokens: Tensor) -> Tensor:
        rows = tokens.flatten(0, -2).float().contiguous()
        return self.linear(rows).unflatten(0, tokens.shape[:-1]).to(tokens.dtype)


def packs_linear_layers() -> bool:
    """Without VNNI, `Int8Linear` is many times slower than fp32."""
    return has_packed_int8() and not cpu_has_int8()


def quantize_linear_layers(model: nn.Module) -> None:
    quantized = _PackedModule if packs_linear_layers() else Int8Linear
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if isinstance(child, nn.Linear):
                setattr(parent, name, quantized(child.weight, child.bias))


def _quantized(rows: Tensor) -> tuple[Tensor, Tensor]:
    """`rows` [N, D] as int8, and the scales [N, 1] that give them back."""
    scales = torch.maximum(rows.amax(-1, keepdim=True), -rows.amin(-1, keepdim=True)).clamp_min(_TINY) / _LEVELS
    return (rows * (1 / scales)).round_().to(torch.int8), scales
