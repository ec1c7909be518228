"""A built model as the commands see it, and MAMS's place in it."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
from torch import Tensor, nn

from mams_core import Adapter, Batch, Glance, Mams, MamsConfig
from mams_patches import ranks
from mams_patches.data.manifest import Clip
from mams_patches.data.prefetch import prefetched
from mams_patches.errors import UserError
from mams_patches.models.options import Wording
from mams_patches.ranks import derived_seed

_NOISE_STREAM = 1


class Captioner(ABC):
    """A built model, and the way from clips to its generator and from its output to text."""

    model: nn.Module
    """It has a submodule `mams` unless it is a baseline."""
    adapter: Adapter
    fast = True
    """Off, `encode` and `adapter.generate` run nothing but upstream's own attention and decoder."""
    least_batch = 1
    """A module waits for this many videos, or for as many as `load` gives at once if that is more."""
    times: Callable[[Clip], np.ndarray | None] | None = None
    """When each of a loaded clip's T frames appears, in seconds."""
    autocast: Callable[[], AbstractContextManager[Any]] = nullcontext
    """Entered around the encoder and the generator while captioning."""

    @abstractmethod
    def load(self, clips: Sequence[Clip]) -> Iterable[Any]:
        """Read `clips` in order, in batches on the CPU. It runs in a thread beside the model."""

    @abstractmethod
    def encode(self, loaded: Any) -> Batch | Glance:
        """Run the encoders on a batch from `load`, or under `mams-glance` only the glance.

        Eval mode, `no_grad` and autocast are the caller's job.
        Apart from their first dimension, the `extras` of all batches have one shape, so that they can be regrouped.
        """

    @abstractmethod
    def text(self, caption: Any) -> str:
        """One result of `adapter.generate` as a sentence."""

    @abstractmethod
    def word(self, wording: Wording) -> None:
        """Write the next captions so. Call it before `load`."""

    @property
    def mams(self) -> Mams | None:
        return mams_of(self.model)

    def batches(self, clips: Sequence[Clip]) -> Iterator[Batch | Glance]:
        for loaded in prefetched(self.load(clips)):
            with self.autocast():
                batch = self.encode(loaded)
            yield batch

    def generators(self) -> list[nn.Module]:
        """The small modules, if any, and then the large one."""
        return self.mams.generators if self.mams else [self.adapter.large]


class TrainedCaptioner(Captioner):
    """That of a backbone which `mams train` trains. Its batches are upstream's, of `eval_batch_size`."""

    read: Callable[[Clip], np.ndarray] | None = None
    """Where `load` gets a clip's frames, if it takes them all at once. A script that was started directly has none."""

    @abstractmethod
    def load(self, clips: Sequence[Clip], *, with_captions: bool = False) -> Iterable[Any]:
        """`with_captions` gives training batches, for `loss`."""

    @abstractmethod
    def loss(self, loaded: Any) -> Tensor:
        """What upstream's loop differentiates; upstream's own loss while the model has no `mams`."""

    def word(self, wording: Wording) -> None:
        for name in (name for name in ("detail", "prompt") if getattr(wording, name) is not None):
            raise UserError(f"a run writes as its training captions were written; leave out --{name}")
        self.limit_search(wording.beams, wording.max_tokens or sys.maxsize)

    @abstractmethod
    def limit_search(self, beams: int | None, tokens: int) -> None:
        """Search with `beams`, or the run's, for at most `tokens` tokens, and never more than the run has room for."""

    @abstractmethod
    def fix_length(self, steps: int) -> None:
        """Make every search, fast or not, take exactly `steps` steps. For benchmarks: it may change the weights."""


def mams_of(model: nn.Module) -> Mams | None:
    found = getattr(model, "mams", None)
    return found if isinstance(found, Mams) else None


def attach_mams(model: nn.Module, adapter: Adapter, config: MamsConfig | None, seed: int) -> Mams | None:
    """Give `model` its `mams` submodule, with noise of this rank's own. Nothing happens without a `config`."""
    if config is not None:
        model.mams = Mams(adapter, config, seed=derived_seed(seed, ranks.rank(), _NOISE_STREAM))
    return mams_of(model)
