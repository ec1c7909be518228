"""SwinBERT's fast path: a BERT that reads the video once.

Upstream's mask never lets a video token see the text, so the video's keys and values serve every step.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from mams_core import Batch
from mams_patches.models.cached_search import KeyValueCache, split_heads
from mams_patches.swinbert.adapter import embed_video, generator_inputs

_MASKED = -10000.0  # what upstream adds to a score whose mask is 0


class CachedDecoder:
    def __init__(self, generator: Any, batch: Batch, mask_token: int) -> None:
        self.generator, self.mask_token = generator, mask_token
        self.layers = list(generator.bert.encoder.layer)
        inputs = generator_inputs(batch)
        states = embed_video(generator.bert, inputs["img_feats"])
        tokens, weights = states.shape[1], generator.bert.img_embedding.weight
        mask = (1 - inputs["attention_mask"][:, None, -tokens:, -tokens:].to(weights.dtype)) * _MASKED
        self.caches: list[KeyValueCache] = []
        for layer in self.layers:
            self.caches.append(cache := KeyValueCache(layer.attention.self, states))
            if layer is not self.layers[-1]:  # Nothing reads the video as it leaves the last layer.
                assert cache.video is not None
                query, (key, value) = split_heads(cache.layer.query(states), cache.heads), cache.video
                attended = scaled_dot_product_attention(query, key, value, mask.to(query.dtype))
                states = _rest_of_layer(layer, attended.transpose(1, 2).flatten(2), states)

    def __call__(self, ids: Tensor) -> Tensor:
        """The next word is what BERT fills in for a [MASK] after the last one."""
        asking = torch.stack([ids[:, -1], torch.full_like(ids[:, -1], self.mask_token)], dim=1)
        positions = torch.arange(ids.shape[1] - 1, ids.shape[1] + 1, device=ids.device).expand_as(asking)
        states = self.generator.bert.embeddings(asking, position_ids=positions)
        for layer, cache in zip(self.layers, self.caches, strict=True):
            cache.append(states)
            states = states[:, 1:] if layer is self.layers[-1] else states
            states = _rest_of_layer(layer, cache.attend(states), states)
            cache.drop_last(1)
        logits: Tensor = self.generator.cls(states[:, 0])
        return logits


def _rest_of_layer(layer: Any, context: Tensor, states: Tensor) -> Tensor:
    attended = layer.attention.output(context, states)
    output: Tensor = layer.output(layer.intermediate(attended), attended)
    return output
