"""A model and an optimiser to hand to a loop written for plain torch, so that an engine does the work.

The loop goes on calling `model(...)`, `loss.backward()`, `clip_grad_norm_(model.parameters())` and
`optimizer.step()`.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from mams_patches.training.engines import Engine


class ModelProxy(nn.Module):
    def __init__(self, engine: Engine, on_loss: Callable[[Tensor], None]) -> None:
        super().__init__()
        self.module, self.engine, self.on_loss = engine.model, engine, on_loss

        class Loss(Tensor):
            """Arithmetic keeps the class, so the loop can scale a loss and add to it before `backward`."""

            def backward(self, *args: Any, **kwargs: Any) -> None:
                engine.backward(self.as_subclass(Tensor))

            def __float__(self) -> float:
                return float(self.item())  # Loops log float(loss), about which torch warns.

        self.loss_type = Loss

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Returns the model's output, whose loss comes alone or first in a tuple."""
        if not self.module.training:
            return self.module(*args, **kwargs)
        output = self.engine.forward(*args, **kwargs)
        loss, *rest = output if isinstance(output, tuple) else (output,)
        self.on_loss(loss)
        loss = loss.as_subclass(self.loss_type)
        return (loss, *rest) if isinstance(output, tuple) else loss

    def parameters(self, recurse: bool = True) -> Any:
        """None, so that the loop's clipping finds nothing: its gradients may be scaled or sharded. The engine clips."""
        return []


class OptimizerProxy:
    def __init__(self, engine: Engine, on_step: Callable[[], None]) -> None:
        self.engine, self.on_step = engine, on_step

    def step(self) -> None:
        self.engine.step()
        self.on_step()

    def zero_grad(self, set_to_none: bool = True) -> None:
        """`step` has cleared the gradients. Some loops call this between micro-batches, which must add up."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self.engine.optimizer, name)
