"""UniVL's fast path: the cross encoder runs once, and the decoder reads one new word a step."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from mams_core import Batch
from mams_patches.hooks import Hooks
from mams_patches.models.cached_search import KeyValueCache, self_attention
from mams_patches.univl.adapter import Generator, generator_inputs

_MASKED = -10000.0  # what upstream adds to the score of padding


class CachedDecoder:
    def __init__(self, generator: Generator, batch: Batch) -> None:
        self.decoder = generator.decoder
        self.layers = self.decoder.decoder.layer
        memory, _, visible = generator._get_cross_output(*generator_inputs(batch))
        mask = (1 - visible.to(memory.dtype)) * _MASKED
        self.words = [KeyValueCache(layer.slf_attn.att) for layer in self.layers]
        self.video = [KeyValueCache(layer.enc_attn.att, memory, mask) for layer in self.layers]
        self.caches = [*self.words, *self.video]

    def __call__(self, ids: Tensor) -> Tensor:
        states = self.decoder.embeddings(ids)[:, -1:]
        for layer, words, video in zip(self.layers, self.words, self.video, strict=True):
            words.append(states)
            states = layer.slf_attn.output(words.attend(states), states)
            states = layer.enc_attn.output(video.attend(states), states)
            states = layer.output(layer.intermediate(states), states)
        logits: Tensor = self.decoder.classifier(states)[:, 0]
        return logits


def use_fused_attention(hooks: Hooks, *encoders: Any) -> None:
    """For inference only: it has no dropout."""
    for attention in (layer.attention.self for encoder in encoders for layer in encoder.encoder.layer):
        hooks.replace(attention, "forward", _fused(attention))


def _fused(attention: Any) -> Callable[[Tensor, Tensor], Tensor]:
    return lambda states, mask: self_attention(attention, states, mask)
