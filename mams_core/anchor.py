"""Making the gradients of a step look the same whichever modules its videos went to.

An optimiser decays a parameter whose gradient is zero and passes over one that has none, so an idle parameter gets a
zero. Several ranks must also produce their gradients in one order, because ZeRO-2 buckets them as they arrive.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from mams_core.devices import rank_count


class Anchor:
    """Make it before anything reads `parameters`, and call it on the loss. The loss keeps its value."""

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        self.parameters = [parameter for parameter in dict.fromkeys(parameters) if parameter.requires_grad]
        # A gradient arrives once all uses of its parameter are differentiated, and the first use comes last.
        self.first_uses = [parameter[...] for parameter in self.parameters] if rank_count() > 1 else None

    def __call__(self, loss: Tensor) -> Tensor:
        if not torch.is_grad_enabled():
            return loss
        used = _leaves(loss)
        idle = [None if parameter in used else parameter for parameter in self.parameters]
        if self.first_uses is not None:
            return _ZeroGradients.apply(loss, idle, False, *self.first_uses)
        needy = [parameter for parameter in idle if parameter is not None]
        return _ZeroGradients.apply(loss, needy, True, *needy) if needy else loss


class _ZeroGradients(torch.autograd.Function):
    """Each of `tensors` gets a zero if it has a parameter in `idle`. A rank that is `alone` needs one an update."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, idle: list[Tensor | None], alone: bool, *tensors: Tensor) -> Tensor:
        ctx.idle, ctx.alone = idle, alone
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        zeros = (
            None if parameter is None or (ctx.alone and parameter.grad is not None) else torch.zeros_like(parameter)
            for parameter in ctx.idle
        )
        return gradient, None, None, *zeros


def _leaves(loss: Tensor) -> set[Tensor]:
    """The parameters that `loss` depends on."""
    seen: set[Any] = {None}
    waiting: list[Any] = [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return {node.variable for node in seen if hasattr(node, "variable")}
