"""Linear layers on 8-bit integers, for an encoder on a CPU."""

import torch
from torch import Tensor, nn

_LEVELS = 127
_TINY = 1e-12


class Int8Linear(nn.Module):
    """Each token has its own scale, found as it passes.

    One scale for a whole frame is ruled by a few outlying tokens, and would tie a frame's result to its batch.
    """

    weight: Tensor
    scales: Tensor
    bias: Tensor

    @torch.no_grad()
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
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


def quantize_linear_layers(model: nn.Module) -> None:
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if isinstance(child, nn.Linear):
                setattr(parent, name, Int8Linear(child.weight, child.bias))


def _quantized(rows: Tensor) -> tuple[Tensor, Tensor]:
    """`rows` [N, D] as int8, and the scales [N, 1] that give them back."""
    scales = torch.maximum(rows.amax(-1, keepdim=True), -rows.amin(-1, keepdim=True)).clamp_min(_TINY) / _LEVELS
    return (rows * (1 / scales)).round_().to(torch.int8), scales
