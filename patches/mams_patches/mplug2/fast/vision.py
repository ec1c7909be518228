"""The vision encoder's blocks on one layout, [B, T, 1 + P, D], for inference.

Upstream copies all tokens into another layout and back around each temporal layer and each attention.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from mams_patches.hooks import Hooks
from mams_patches.models.cached_search import encoder_linear, split_heads

_QUICK_GELU = 1.702


def keep_one_layout(hooks: Hooks, visual: Any) -> None:
    def forward(tokens: Tensor, frames: int) -> Tensor:
        """`tokens` and the result are [1 + P, B·T, D]."""
        states = tokens.transpose(0, 1).unflatten(0, (-1, frames)).clone(memory_format=torch.contiguous_format)
        for block in visual.transformer.resblocks:
            states[:, :, 1:] += _local_temporal(block.lmhra1, states)[:, :, 1:]
            states += _within_frames(block.attn, block.ln_1(states))
            states[:, :, 1:] += _local_temporal(block.lmhra2, states)[:, :, 1:]
            states += _linear(block.mlp.c_proj, _quick_gelu_(_linear(block.mlp.c_fc, block.ln_2(states))))
        return states.flatten(0, 1).transpose(0, 1)

    hooks.replace(visual.transformer, "forward", forward)


def _within_frames(attention: Any, states: Tensor) -> Tensor:
    projected = encoder_linear(states.flatten(0, 1), attention.in_proj_weight, attention.in_proj_bias)
    query, key, value = (split_heads(part, attention.num_heads) for part in projected.chunk(3, -1))
    attended = functional.scaled_dot_product_attention(query, key, value)
    return _linear(attention.out_proj, attended.transpose(1, 2).reshape(states.shape))


def _local_temporal(layer: Any, states: Tensor) -> Tensor:
    """Its outer convolutions are linear layers, and the inner one mixes each channel over three frames."""
    narrow = _linear(layer.down_proj, layer.ln(states))
    before, now, after = layer.conv.weight.flatten(1).T.contiguous()
    mixed = torch.addcmul(layer.conv.bias, narrow, now)
    mixed[:, 1:].addcmul_(narrow[:, :-1], before)
    mixed[:, :-1].addcmul_(narrow[:, 1:], after)
    return _linear(layer.up_proj, _quick_gelu_(mixed))


def _linear(layer: Any, states: Tensor) -> Tensor:
    return encoder_linear(states, layer.weight, layer.bias)


def _quick_gelu_(states: Tensor) -> Tensor:
    return functional.silu(states.mul_(_QUICK_GELU), inplace=True).div_(_QUICK_GELU)
