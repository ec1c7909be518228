"""The beam search that all backbones share. Shapes: V videos with K beams each, which are neighbouring rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor


class Cache(Protocol):
    def select(self, videos: Tensor | None, beams: Tensor, /) -> None:
        """Keep these `videos` (None for all), and go on from the rows `beams`."""


class StepDecoder(Protocol):
    @property
    def caches(self) -> Sequence[Cache]: ...

    def __call__(self, ids: Tensor) -> Tensor:
        """The next word's logits [V·K, vocabulary] after `ids` [V·K, length]. The caches hold all earlier steps."""


@dataclass
class Beams:
    """The searches that are still going. At the first step, each has one beam."""

    videos: Tensor
    """[V]: each one's row in the batch."""
    ids: Tensor
    """[V, K, length], with the prompt."""
    scores: Tensor
    """[V, K]"""


@dataclass
class Rules:
    """The plainest: no length penalty, and a search is over when its best beam ends. One beam is greedy decoding.

    A backbone whose upstream has other rules overrides these.
    """

    beams: int
    max_steps: int
    end: int

    def advance(self, beams: Beams, logits: Tensor, step: int) -> tuple[Tensor, Tensor, Tensor]:
        """From `logits` [V, K, vocabulary], the new beams' scores, origins among the old, and words, each [V, K']."""
        totals = beams.scores[..., None] + logits.float().log_softmax(-1)
        scores, places = totals.flatten(1).topk(self.beams)
        return scores, places // logits.shape[-1], places % logits.shape[-1]

    def finished(self, beams: Beams, step: int) -> Tensor:
        """[V]: the searches that are over. It may keep hypotheses of its own, and change `beams.scores`."""
        return beams.ids[:, 0, -1] == self.end

    def best(self, beams: Beams, row: int) -> list[int]:
        """The result of a search that is over, or has reached `max_steps`."""
        return beams.ids[row, 0].tolist()


def beam_search(decoder: StepDecoder, prompts: Tensor, rules: Rules) -> list[list[int]]:
    """Continue `prompts` [V, length]. A finished video leaves the batch."""
    device = prompts.device
    beams = Beams(
        torch.arange(len(prompts), device=device), prompts[:, None], torch.zeros(len(prompts), 1, device=device)
    )
    results: dict[int, list[int]] = {}
    for step in range(rules.max_steps):
        videos, width = beams.scores.shape
        logits = decoder(beams.ids.flatten(0, 1)).unflatten(0, (videos, width))
        scores, origins, words = rules.advance(beams, logits, step)
        rows = origins + width * torch.arange(videos, device=device)[:, None]
        beams = Beams(beams.videos, torch.cat([beams.ids.flatten(0, 1)[rows], words[..., None]], -1), scores)

        over = rules.finished(beams, step) | (step + 1 == rules.max_steps)
        ended = over.nonzero().flatten().tolist()
        results.update({int(beams.videos[row]): rules.best(beams, row) for row in ended})
        if len(ended) == videos:
            break
        going = (~over).nonzero().flatten()
        beams = Beams(beams.videos[going], beams.ids[going], beams.scores[going])
        for cache in decoder.caches:
            cache.select(going if ended else None, rows[going].flatten())
    return [results[video] for video in range(len(prompts))]
