"""The shared search on transformers' language model.

Its own `generate` reads a video once for every beam, and keeps finished captions in the batch until the last ends.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mams_patches.models.cached_search import Beams, Rules
from mams_patches.smolvlm.generator import Generator


class CachedDecoder:
    """`inputs` [V, N, D] are the embedded prompts, padded on the left as `mask` [V, N] says."""

    def __init__(self, generator: Generator, inputs: Tensor, mask: Tensor) -> None:
        self.generator, self.inputs, self.mask = generator, inputs, mask
        self.cache: Any = None

    @property
    def caches(self) -> Sequence[Any]:
        return [self]

    def __call__(self, ids: Tensor) -> Tensor:
        inputs = self.inputs
        if ids.shape[1]:
            inputs = self.generator.language.embed_tokens(ids[:, -1:])
            self.mask = nn.functional.pad(self.mask, (0, 1), value=1)
        places = (self.mask.cumsum(-1) - 1).clamp_min(0)[:, -inputs.shape[1] :]
        output = self.generator.language(
            inputs_embeds=inputs, attention_mask=self.mask, position_ids=places, cache=self.cache, use_cache=True
        )
        self.cache = output.cache
        logits: Tensor = self.generator.head(output.last_hidden_state[:, -1:])[:, 0]
        return logits

    def select(self, videos: Tensor | None, rows: Tensor) -> None:
        if rows.tolist() != list(range(len(self.mask))):
            self.cache.reorder_cache(rows)
            self.mask = self.mask[rows]


class LikeliestCaption(Rules):
    """A beam that is complete keeps its score, and wins once every other has fallen below it.

    `is_complete` takes a beam's ids and the word that would most likely follow.
    """

    def __init__(self, beams: int, max_steps: int, end: int, is_complete: Callable[[list[int], int], bool]) -> None:
        super().__init__(beams, max_steps, end)
        self.is_complete = is_complete

    def advance(self, beams: Beams, logits: Tensor, step: int) -> tuple[Tensor, Tensor, Tensor]:
        only_the_end = logits.new_full(logits.shape[-1:], -torch.inf)
        only_the_end[self.end] = 0
        found = map(self.is_complete, beams.ids.flatten(0, 1).tolist(), logits.argmax(-1).flatten().tolist())
        complete = torch.tensor(list(found), device=logits.device).view_as(beams.scores)
        return super().advance(beams, torch.where(complete[..., None], only_the_end, logits), step)
