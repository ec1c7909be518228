"""Upstream's rules of search, for the shared cached search. Each also keeps the score that upstream reports."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mams_patches.models.cached_search import Beams, Rules


class Greedy(Rules):
    """A caption that runs out of room has its last word replaced by the end."""

    def __init__(self, max_steps: int, end: int) -> None:
        super().__init__(1, max_steps, end)
        self.log_probabilities: dict[int, float] = {}

    def advance(self, beams: Beams, logits: Tensor, step: int) -> tuple[Tensor, Tensor, Tensor]:
        words = logits.argmax(-1)
        gained = logits.float().log_softmax(-1).gather(-1, words[..., None])[..., 0]
        return beams.scores + gained, torch.zeros_like(words), words

    def best(self, beams: Beams, row: int) -> list[int]:
        ids = beams.ids[row, 0].tolist()
        self.log_probabilities[int(beams.videos[row])] = float(beams.scores[row, 0]) / (len(ids) - 1)
        return [*ids[:-1], self.end]


class BeamRules(Rules):
    """Twice as many candidates as beams. One that ends goes to upstream's own `BeamHypotheses`, which ranks them."""

    def __init__(self, beams: int, max_steps: int, end: int, new_hypotheses: Callable[[], Any]) -> None:
        super().__init__(beams, max_steps, end)
        self.log_probabilities: dict[int, float] = {}
        self._hypotheses: dict[int, Any] = defaultdict(new_hypotheses)
        self._done: list[bool] = []

    def advance(self, beams: Beams, logits: Tensor, step: int) -> tuple[Tensor, Tensor, Tensor]:
        totals = beams.scores[..., None] + logits.float().log_softmax(-1)
        scores, places = totals.flatten(1).topk(2 * self.beams)
        origins, words = places // logits.shape[-1], places % logits.shape[-1]
        ends = (words == self.end) | (step + 1 == self.max_steps)
        # Upstream goes down the candidates only until it has filled the beams.
        reached = ends & ((~ends).cumsum(1) < self.beams)

        kept = [self._hypotheses[video] for video in beams.videos.tolist()]
        values, sources = scores.tolist(), origins.tolist()
        self._done = [hypotheses.is_done(row[0]) for hypotheses, row in zip(kept, values, strict=True)]
        for row, rank in reached.nonzero().tolist():
            if not self._done[row]:
                kept[row].add(beams.ids[row, sources[row][rank]], values[row][rank])
        going = ends.int().argsort(dim=1, stable=True)[:, : self.beams]
        return scores.gather(1, going), origins.gather(1, going), words.gather(1, going)

    def finished(self, beams: Beams, step: int) -> Tensor:
        return torch.tensor(self._done, device=beams.ids.device)

    def best(self, beams: Beams, row: int) -> list[int]:
        video = int(beams.videos[row])
        ((self.log_probabilities[video], ids),) = self._hypotheses[video].hyp
        return [*ids.tolist(), self.end]
