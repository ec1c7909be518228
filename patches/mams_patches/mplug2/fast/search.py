"""Upstream's beam search: its own code on any generator, and its rules for the fast path."""

import copy
from typing import Any

import torch
from torch import Tensor

from mams_patches.models.cached_search import Beams, Rules

_TOO_EARLY = -1e20


def upstream_search(searcher: Any, decoder: Any, memory: Tensor, prompts: Tensor) -> list[list[int]]:
    """`searcher` is the model's `beam_generator`."""
    searcher = copy.copy(searcher)
    searcher.model = decoder
    inputs = [memory.contiguous(), prompts.new_ones(memory.shape[:2]), prompts.contiguous()]
    return [best.tolist() for (best,) in searcher.translate_batch(inputs)[0]]


class PenalisedRules(Rules):
    """A length penalty and a minimum length. A beam that ends is noted and goes on; the best of those noted wins."""

    def __init__(self, searcher: Any) -> None:
        super().__init__(searcher.beam_size, searcher.max_length, searcher.end_token)
        self.min_steps, self.exponent = searcher.min_length, searcher.alpha
        self.noted: dict[int, tuple[float, list[int]]] = {}

    def advance(self, beams: Beams, logits: Tensor, step: int) -> tuple[Tensor, Tensor, Tensor]:
        # Upstream's order of operations, so that scores round and tie as they do there.
        chances = logits.float().softmax(-1).log()
        if step < self.min_steps:
            chances[..., self.end] = _TOO_EARLY
        penalty = ((step + 6) / 6) ** self.exponent
        self.penalised, places = ((chances + beams.scores[..., None]) / penalty).flatten(1).topk(self.beams)
        return self.penalised * penalty, places // logits.shape[-1], places % logits.shape[-1]

    def finished(self, beams: Beams, step: int) -> Tensor:
        ends = (beams.ids[..., -1] == self.end) | (step + 1 == self.max_steps)
        for row, beam in torch.nonzero(ends).tolist():
            video, score = int(beams.videos[row]), float(self.penalised[row, beam])
            if video not in self.noted or score > self.noted[video][0]:
                self.noted[video] = score, beams.ids[row, beam].tolist()
        return ends[:, 0]

    def best(self, beams: Beams, row: int) -> list[int]:
        return self.noted[int(beams.videos[row])][1]
