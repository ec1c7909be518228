"""The parts of MAMS's loss and its small share, averaged between two of a `Trainer`'s logs."""

from typing import Any

import torch
from torch import Tensor

from mams_core import Losses

_NAMES = ("caption_loss", "within_loss", "cross_loss", "router_loss", "small_share")


class Tally:
    def __init__(self) -> None:
        self.sums: Tensor | None = None

    def add(self, losses: Losses) -> None:
        """Each batch counts by its videos. The sums stay on the device, so that a step does not wait for it."""
        small = (losses.chosen < losses.trained.shape[1] - 1).float().mean()
        means = [losses.caption, losses.within, losses.cross, losses.router, small, torch.ones_like(small)]
        sums = torch.stack([each.detach().float() for each in means]) * len(losses.chosen)
        self.sums = sums if self.sums is None else self.sums + sums

    def take(self, accelerator: Any) -> dict[str, float]:
        """The means over all ranks since the last call."""
        if self.sums is None:
            return {}
        (*sums, videos), self.sums = accelerator.reduce(self.sums, "sum").tolist(), None
        return {name: total / videos for name, total in zip(_NAMES, sums, strict=True)}
