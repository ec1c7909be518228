"""UniVL's fast path: the cross encoder runs once, and the decoder reads one new word a step."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from mams_core import Batch
from mams_patches.hooks import Hooks
from mams_patches.models.fast_layers import MASKED, KeyValueCache, encoder_linear, self_attention, use_quick_layers
from mams_patches.univl.adapter import Generator, generator_inputs


class CachedDecoder:
    def __init__(self, generator: Generator, batch: Batch) -> None:
        self.decoder = generator.decoder
        self.layers = self.decoder.decoder.layer
        text, video, text_mask, video_mask = generator_inputs(batch)
        is_video = torch.cat([torch.zeros_like(text_mask), torch.ones_like(video_mask)], dim=1)
        states = generator.cross.embeddings(torch.cat([text, video], dim=1), is_video)
        # Every token has its position by now, so what is padding in all the clips can go.
        visible = torch.cat([text_mask, video_mask], dim=1)
        used = visible.bool().any(0)
        mask = (1 - visible[:, used].to(states.dtype)) * MASKED
        memory = generator.cross.encoder(states[:, used], mask[:, None, None], output_all_encoded_layers=False)[-1]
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


def speed_up_encoders(hooks: Hooks, model: Any) -> None:
    """For inference only. BERT stops at the longest transcript, and gives zeros for the padding that nothing reads."""

    def without_padding(bert: Callable[..., Any], ids: Tensor, types: Tensor, mask: Tensor, **options: Any) -> Any:
        length = int(mask.sum(1).max())
        layers, pooled = bert(ids[:, :length], types[:, :length], mask[:, :length], **options)
        return [nn.functional.pad(layers[-1], (0, 0, 0, ids.shape[1] - length))], pooled

    hooks.wrap(model.bert, "forward", without_padding)
    use_fused_attention(hooks, model.bert, model.visual)
    for encoder in (model.bert.encoder, model.visual.encoder):
        use_quick_layers(hooks, encoder, encoder_linear)


def use_fused_attention(hooks: Hooks, *encoders: Any) -> None:
    """For inference only: it has no dropout."""
    for attention in (layer.attention.self for encoder in encoders for layer in encoder.encoder.layer):
        hooks.replace(attention, "forward", _fused(attention))


def _fused(attention: Any) -> Callable[[Tensor, Tensor], Tensor]:
    return lambda states, mask: self_attention(attention, states, mask)
