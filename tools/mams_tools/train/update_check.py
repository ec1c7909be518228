"""Whether an engine moves the weights as plain fp32 does.

The update is one of SGD, because Adam moves a weight as far whatever the scale of its gradient.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mams_patches import ranks
from mams_patches.errors import TrainingError, UserError
from mams_patches.models.precision import DTYPES
from mams_patches.training import engines
from mams_patches.training.engines.nvidia_amp import has_nvidia_amp
from mams_patches.training.settings import EngineSettings

_LEAST_TOLERANCE = {"fp32": 1e-3, "fp16": 0.05, "bf16": 0.1}
_MOST_TOLERANCE = 0.45  # An update of half or twice the size always fails.
_ROUNDING_ALLOWANCE = 4  # The engine rounds activations and gradients too, and the estimate rounds only weights.
_TRIES = 16  # fp16 skips updates, halving a loss scale of 2**16, until the gradients fit.


class _Loss(nn.Module):
    """Engines see only what passes through `forward`."""

    def __init__(self, model: nn.Module, loss: Callable[[Any], Tensor]) -> None:
        super().__init__()
        self.model, self.loss = model, loss

    def forward(self, loaded: Any) -> Tensor:
        # No dropout, whose masks can differ between precisions; but a model may give its loss only in training.
        self.model.eval()
        self.model.training = True
        return self.loss(loaded)


def describe_engine(settings: EngineSettings) -> str:
    stage = f" ZeRO-{settings.zero_stage}" if settings.engine == "deepspeed" else ""
    return f"{settings.engine}{stage} in {settings.precision}"


def compare_update(
    settings: EngineSettings, model: nn.Module, loss: Callable[[Any], Tensor], batches: Sequence[Any]
) -> tuple[float, float]:
    """The relative error of one update over the micro-`batches`, which the ranks share, and the error allowed.

    The model is of no use afterwards.
    """
    trained, weights = _Loss(model, loss), [each for each in model.parameters() if each.requires_grad]
    gradient = _plain_gradient(trained, weights, batches)
    if not 0 < (steepness := norm(gradient)) < math.inf:
        raise TrainingError(f"in plain fp32 the gradient's norm is {steepness}; check the weights and the clips")
    rounding = _rounding_error(trained, weights, batches, gradient, DTYPES[settings.precision])
    tolerance = min(_LEAST_TOLERANCE[settings.precision] + _ROUNDING_ALLOWANCE * rounding, _MOST_TOLERANCE)

    # A step as long as the weights shows in half precision. A clip that bit would hide a gradient that is too large.
    rate = norm(weights) / steepness
    engine = engines.make_engine(settings, trained, torch.optim.SGD(weights, rate), 2 * steepness)
    before, share = _copies(weights), batches[ranks.rank() :: ranks.world_size()]
    for _ in range(_TRIES if settings.precision == "fp16" else 1):
        for number, loaded in enumerate(share, 1):
            engine.closes_update = number == len(share)
            engine.backward(engine.forward(loaded) / len(share))
        engine.step()
        moved = [(old - new) / rate for old, new in zip(before, _copies(weights), strict=True)]
        if norm(moved) != 0:
            break
    return _relative_error(moved, gradient), tolerance


def require_right_update(settings: EngineSettings) -> None:
    """Check the engine on a small stand-in model. Every rank must call it."""
    if settings.engine == "apex" and has_nvidia_amp():
        return  # It can be set up only once in a process.
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 4)).to(ranks.device())
        batches = torch.randn(2 * ranks.world_size(), 8, 16).to(ranks.device()).unbind()
    error, tolerance = compare_update(settings, model, lambda inputs: model(inputs).float().square().mean(), batches)
    for worst in (each for each in ranks.gather(error) if not each <= tolerance):
        raise UserError(
            f"an update under {describe_engine(settings)} is off by {worst:.0%} from plain fp32, so training would "
            "go wrong; choose another --engine, or --set another zero_stage or precision"
        )


def norm(tensors: Iterable[Tensor]) -> float:
    return math.hypot(*(torch.linalg.vector_norm(each.detach(), dtype=torch.float64).item() for each in tensors))


def _plain_gradient(trained: _Loss, weights: Sequence[Tensor], batches: Sequence[Any]) -> list[Tensor]:
    for loaded in batches:
        (trained(loaded) / len(batches)).backward()
    gradient = _copies(torch.zeros_like(each) if each.grad is None else each.grad for each in weights)
    trained.zero_grad()
    return gradient


def _rounding_error(
    trained: _Loss, weights: Sequence[Tensor], batches: Sequence[Any], gradient: Sequence[Tensor], dtype: torch.dtype
) -> float:
    """How far the gradient moves when the weights are rounded. Near a minimum that is far, whatever the engine."""
    if dtype == torch.float32:
        return 0.0
    exact = _copies(weights)
    for each in weights:
        each.detach().copy_(each.detach().to(dtype))
    error = _relative_error(_plain_gradient(trained, weights, batches), gradient)
    for each, value in zip(weights, exact, strict=True):
        each.detach().copy_(value)
    return error if math.isfinite(error) else 0.0


def _copies(tensors: Iterable[Tensor]) -> list[Tensor]:
    return [each.detach().to("cpu", torch.float32, copy=True) for each in tensors]


def _relative_error(found: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    return norm(ours - theirs for ours, theirs in zip(found, expected, strict=True)) / norm(expected)
