"""mPLUG-2's fast path: the video's keys and values are made once, and the decoder reads one new word a step."""

from typing import Any

from torch import Tensor

from mams_patches.hooks import Hooks
from mams_patches.models.cached_search import KeyValueCache, self_attention


class CachedDecoder:
    def __init__(self, decoder: Any, memory: Tensor) -> None:
        self.decoder, self.layers = decoder, decoder.bert.encoder.layer
        self.words = [KeyValueCache(layer.attention.self) for layer in self.layers]
        self.video = [KeyValueCache(layer.crossattention.self, memory) for layer in self.layers]
        self.caches = [*self.words, *self.video]
        self.seen = 0

    def __call__(self, ids: Tensor) -> Tensor:
        states = self.decoder.bert.embeddings(ids[:, self.seen :], past_key_values_length=self.seen)
        self.seen = ids.shape[1]
        for layer, words, video in zip(self.layers, self.words, self.video, strict=True):
            words.append(states)
            states = layer.attention.output(words.attend(states), states)
            states = layer.crossattention.output(video.attend(states), states)
            states = layer.feed_forward_chunk(states)
        logits: Tensor = self.decoder.cls(states[:, -1])
        return logits


def fuse_universal_attention(hooks: Hooks, text_encoder: Any) -> None:
    """In the last layer all video tokens attend to each other, without a mask: a gigabyte of weights a video."""
    attention = text_encoder.encoder.layer[-1].attention.self
    hooks.replace(attention, "forward", lambda states, *unused: (self_attention(attention, states), (None, None)))
