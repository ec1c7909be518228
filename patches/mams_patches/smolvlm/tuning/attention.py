"""Causal attention under a mask, on a CPU. There torch's own kernel computes the hidden half too."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

_NAME = "mams_in_blocks"
_BLOCK = 128


def attend_in_blocks(language: Any) -> None:
    AttentionInterface.register(_NAME, in_blocks)
    AttentionMaskInterface.register(_NAME, sdpa_mask)
    language.set_attn_implementation(_NAME)


def in_blocks(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """Each block of queries reads the keys up to its own end."""
    if mask is None or not query.is_cpu or options.get("dropout"):
        result: tuple[Tensor, None] = sdpa_attention_forward(module, query, key, value, mask, **options)
        return result
    if mask.dtype == torch.bool:
        mask = torch.where(mask, 0.0, torch.finfo(torch.float16).min)
    query, key, mask = (each.to(value.dtype) for each in (query * options["scaling"], key, mask))
    # The heads that share a key are stacked as further queries, so that no key is copied.
    by_key, outputs = (len(key), key.shape[1], -1), []
    end = key.shape[2] - query.shape[2]
    for block, hidden in zip(query.split(_BLOCK, 2), mask.split(_BLOCK, 2), strict=True):
        end += block.shape[2]
        logits = (block.reshape(*by_key, key.shape[3]) @ key[:, :, :end].mT).view(*block.shape[:3], end)
        weights = (logits + hidden[..., :end]).softmax(-1)
        outputs.append((weights.view(*by_key, end) @ value[:, :, :end]).view(block.shape))
    return torch.cat(outputs, 2).transpose(1, 2).contiguous(), None
