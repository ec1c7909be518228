"""SwinBERT's fast path: fused attention in Video Swin, and a BERT that reads the video once.

Upstream's mask never lets a video token see the text, so the video's keys and values serve every step.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from mams_core import Batch
from mams_patches.hooks import Hooks
from mams_patches.models.cached_search import KeyValueCache, split_heads
from mams_patches.swinbert.adapter import embed_video, generator_inputs

_MASKED = -10000.0  # what upstream adds to a score whose mask is 0
_PIECE = 2**19  # elements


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


def use_fused_attention(hooks: Hooks, swin: Any) -> None:
    """For inference only: it has no dropout."""
    for block in (block for stage in swin.backbone.layers for block in stage.blocks):
        hooks.replace(block.attn, "forward", functools.partial(_window_attention, block.attn))
        hooks.wrap(block.mlp, "forward", _token_by_token)


def _window_attention(layer: Any, windows: Tensor, mask: Tensor | None = None) -> Tensor:
    """`windows` [videos · W, N, D] attend within themselves. `mask` [W, N, N] keeps a shifted window's parts apart."""
    size = windows.shape[1]
    places = layer.relative_position_index[:size, :size].flatten()
    bias = layer.relative_position_bias_table.T.contiguous().index_select(1, places).view(1, -1, size, size)

    def attend(added: Tensor, some: Tensor) -> Tensor:
        query, key, value = layer.qkv(some).unflatten(-1, (3, layer.num_heads, -1)).permute(2, 0, 3, 1, 4)
        attended = scaled_dot_product_attention(query, key, value, added.to(query.dtype), scale=layer.scale)
        projected: Tensor = layer.proj(attended.transpose(1, 2).flatten(2))
        return projected

    if mask is None:
        return _in_pieces(functools.partial(attend, bias), windows)
    # There are at most eight different masks, and a first row tells which. So none is repeated for each window.
    kinds = mask[:, 0].unique(dim=0, return_inverse=True)[1].repeat(len(windows) // len(mask))
    groups = kinds.argsort(stable=True).split(kinds.bincount().tolist())
    results = [_in_pieces(functools.partial(attend, bias + mask[rows[0]]), windows[rows]) for rows in groups]
    return torch.cat(results)[torch.cat(groups).argsort()]


def _token_by_token(mlp: Callable[[Tensor], Tensor], tokens: Tensor) -> Tensor:
    return _in_pieces(mlp, tokens.flatten(0, -2)).view(tokens.shape)


def _in_pieces(function: Callable[[Tensor], Tensor], rows: Tensor) -> Tensor:
    """On a CPU, the first stages' tensors of 100 MB cost more to page in than to compute."""
    if rows.device.type != "cpu" or rows.numel() <= 2 * _PIECE:
        return function(rows)
    return torch.cat([function(piece) for piece in rows.split(max(1, _PIECE // rows[0].numel()))])
