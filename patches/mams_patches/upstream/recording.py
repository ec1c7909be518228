"""What `mams regress` records of a model. A backbone takes part with a `REGRESSION` in its `regression` module."""

import itertools
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from mams_patches.data.manifest import Clip
from mams_patches.hooks import Hooks
from mams_patches.training.run import Run
from mams_patches.upstream.script import Original


@dataclass(frozen=True)
class Trial:
    """One side of a comparison: upstream's or ours."""

    run: Run
    """A baseline in fp32, whose `work` folder is this side's alone."""
    clips: Sequence[Clip]
    """Each has one caption."""
    weights: Path
    """The whole model's `state_dict`, as safetensors."""
    checkout: Path | None
    """Upstream's side has a copy of the pinned commit, which it may write to."""
    is_ours: bool


class Recorded(BaseException):
    """Leaves a script that has shown all that is wanted. Upstream's `except Exception` lets it through."""


@dataclass
class Recording:
    brief: bool = False
    """Whether the script may stop once it has given gradients and captions, both of the weights that it loaded."""
    losses: list[float] = field(default_factory=list)
    gradients: dict[str, Tensor] = field(default_factory=dict)
    """At the first update."""
    captions: list[str] = field(default_factory=list)
    rates: list[float] = field(default_factory=list)
    initial: dict[str, Tensor] = field(default_factory=dict)
    """The weights that the model was built with, where building them is worth comparing."""

    def watch_losses(self, model: nn.Module) -> None:
        def note(model: nn.Module, inputs: Any, output: Any) -> None:
            if model.training:
                self.losses.append((output[0] if isinstance(output, tuple) else output).item())

        model.register_forward_hook(note)

    def watch_script(self, hooks: Hooks, script: dict[str, Any], builder: str, optimizer: str) -> list[Any]:
        """Both name globals of `script`. Returns a list that receives each model that `builder` makes."""
        models = []

        def build(original: Original, *args: Any) -> Any:
            models.append(model := original(*args))
            self.watch_losses(model)
            return model

        def step(original: Original, optimizer: Any) -> Any:
            self.note_gradients(models[0])
            return None if self.brief else original(optimizer)

        hooks.wrap(script, builder, build)
        hooks.wrap(script[optimizer], "step", step)
        return models

    def note_gradients(self, model: nn.Module) -> None:
        self.gradients = self.gradients or gradients_of(model)


@dataclass(frozen=True)
class Regression:
    record: Callable[[Trial, Recording], None]
    """It gets a process of its own, and need not take its hooks off."""
    reference: str = "upstream"
    """What ours is compared with."""
    has_fast_decoder: bool = True


def gradients_of(model: nn.Module) -> dict[str, Tensor]:
    return {name: each.grad.to("cpu", copy=True) for name, each in model.named_parameters() if each.grad is not None}


def become_script(path: Path, checkout: Path, arguments: Sequence[str]) -> tuple[str, bool]:
    """Make this process look as if the script had been started. Returns its source, and whether that is patched."""
    source = path.read_text(encoding="utf-8")
    is_patched = "mams_patches" in source
    sys.argv = [str(path), *(arguments if is_patched else _without_our_flags(arguments))]
    sys.path.insert(0, str(checkout))
    sys.dont_write_bytecode = True
    return source, is_patched


def _without_our_flags(arguments: Sequence[str]) -> list[str]:
    flags: Iterable[str] = itertools.accumulate(arguments, lambda flag, word: word if word.startswith("--") else flag)
    return [word for word, flag in zip(arguments, flags, strict=True) if not flag.startswith("--mams-")]
