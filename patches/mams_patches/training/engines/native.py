"""What every engine does, and the one that needs only torch."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from mams_patches import ranks
from mams_patches.training.settings import EngineSettings


def autocast(precision: str) -> torch.autocast:
    dtype = torch.float16 if precision == "fp16" else torch.bfloat16
    return torch.autocast(ranks.device().type, dtype, enabled=precision != "fp32")


@dataclass(frozen=True)
class Step:
    gradient_norm: float
    """Of the whole unscaled gradient, before clipping."""
    skipped: bool
    """The gradient overflowed, so the weights stayed as they were."""
    learning_rate: float
    """The highest of the optimiser's groups. It means nothing for a step that was skipped."""


class Engine(ABC):
    """The training loop owns accumulation: it divides the loss, and calls `step` once for each update."""

    name: str
    closes_update = True
    """Whether the next micro-batch is the last before a `step`. Only then need the ranks exchange gradients."""
    last_step: Step

    def __init__(
        self, settings: EngineSettings, model: nn.Module, optimizer: torch.optim.Optimizer, clip: float
    ) -> None:
        self.settings, self.model, self.optimizer, self.clip = settings, model, optimizer, clip
        self.wrapped: Any = self.wrap()
        self._until_backward = ExitStack()
        self._rates: list[float] = []
        self.stepping_optimizer().register_step_pre_hook(self._note_rates)

    @abstractmethod
    def wrap(self) -> nn.Module:
        """The model as this engine runs it."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not self.closes_update and self.wrapped is not self.model:
            self._until_backward.enter_context(self.wrapped.no_sync())
        with autocast(self.settings.precision):
            return self.wrapped(*args, **kwargs)

    def backward(self, loss: Tensor) -> None:
        with self._until_backward:
            self.differentiate(loss)

    def differentiate(self, loss: Tensor) -> None:
        loss.backward()

    def step(self) -> None:
        """Clip, update the weights and clear the gradients."""
        self._rates.clear()
        norm, skipped = self.update()
        self.last_step = Step(norm, skipped, max(self._rates, default=math.nan))

    @abstractmethod
    def update(self) -> tuple[float, bool]:
        """The work of `step`. Returns the gradient's norm, and whether the step was skipped."""

    def stepping_optimizer(self) -> Any:
        return self.optimizer

    def _note_rates(self, optimizer: Any, *call: Any) -> None:
        """ZeRO steps one group at a time. BertAdam keeps its schedule inside, and tells it through `get_lr`."""
        scheduled = getattr(optimizer, "get_lr", None)
        self._rates += scheduled() if scheduled else [float(group["lr"]) for group in optimizer.param_groups]

    @abstractmethod
    def state_dict(self) -> dict[str, Any]:
        """This rank's share of the optimiser."""

    @abstractmethod
    def load_state_dict(self, state: dict[str, Any]) -> None: ...

    def stored_types(self) -> list[Any]:
        """The classes in `state_dict` that `torch.load` must be allowed to build."""
        return []


def clip_gradients(parameters: Iterable[Tensor], limit: float) -> Tensor:
    """Returns the norm that they had. A `limit` of 0 only measures it."""
    if limit:
        return nn.utils.clip_grad_norm_(parameters, limit)
    return nn.utils.get_total_norm([parameter.grad for parameter in parameters if parameter.grad is not None])


def data_parallel(model: nn.Module) -> nn.Module:
    if ranks.world_size() == 1:
        return model
    return nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)


class TorchEngine(Engine):
    name = "torch DDP"

    def wrap(self) -> nn.Module:
        self.scaler = torch.GradScaler(ranks.device().type, enabled=self.settings.precision == "fp16")
        return data_parallel(self.model)

    def differentiate(self, loss: Tensor) -> None:
        self.scaler.scale(loss).backward()

    def update(self) -> tuple[float, bool]:
        self.scaler.unscale_(self.optimizer)
        norm = clip_gradients(self.model.parameters(), self.clip)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.model.zero_grad()
        return (value := norm.item()), self.scaler.is_enabled() and not math.isfinite(value)

    def state_dict(self) -> dict[str, Any]:
        return {"optimizer": self.optimizer.state_dict(), "scaler": self.scaler.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state["optimizer"])
        self.scaler.load_state_dict(state["scaler"])
