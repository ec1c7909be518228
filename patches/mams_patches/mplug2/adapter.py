"""mPLUG-2's generator, its universal layers and decoder, for MAMS (the paper's A.2.2). A slot is one frame.

The frames' mean CLS token is always kept. Frames are never padding: a short video repeats some.
"""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from mams_core import Adapter, Batch, CaptionLoss, Probe, attention_rows, copy_with_ties
from mams_patches.hooks import Hooks
from mams_patches.models.glance import THUMBNAIL_WIDTH
from mams_patches.mplug2.fast import fuse_universal_attention

MEMORY = "memory"
"""The extra that holds the large module's `memory` of the encoded frames at inference, for probing and decoding."""
_IGNORED = -100


class Generator(nn.Module):
    """Stands in as `self` for upstream's `forward`, with the video already encoded."""

    large = use_checkpoint = False
    visual_encoder = SimpleNamespace(visual=lambda tokens, **options: tokens)

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.text_encoder: Any = model.text_encoder
        self.visn_emb_norm, self.visn_emb_dropout = model.visn_emb_norm, model.visn_emb_dropout
        self.text_decoder: Any = model.text_decoder
        self.prompt, self.prompt_length = model.prompt, model.prompt_length
        self.tokenizer = SimpleNamespace(pad_token_id=model.tokenizer.pad_token_id)
        self.model_class = type(model)

    def forward(self, batch: Batch) -> None:
        """The teacher-forced pass. Its loss is a mean over the batch, so the adapter takes the logits instead."""
        caption = SimpleNamespace(input_ids=batch.extras["caption"], attention_mask=batch.extras["caption_mask"])
        self.model_class.forward(self, _sequence(batch), caption)

    def memory(self, batch: Batch, *, fused: bool) -> Tensor:
        """[B, 1 + T·P, D]: what the decoder attends to. Only without dropout may it be `fused`."""
        with Hooks() as hooks:
            if fused:
                fuse_universal_attention(hooks, self.text_encoder)
            memory: Tensor = self.model_class.forward(self, _sequence(batch), train=False)[0]
        return memory

    def generation(self, memory: Tensor, visible: Tensor) -> tuple[Tensor, Tensor]:
        """Where upstream's `forward` would start its search."""
        return memory, visible


Search = Callable[[Generator, Batch], Sequence[list[int]]]


class MPlug2Adapter(Adapter):
    large: Generator

    def __init__(self, model: Any, search: Search, *, probe_with_caption: bool) -> None:
        self.model, self.search, self.probe_with_caption = model, search, probe_with_caption
        self.large = Generator(model)
        self.frames_per_slot = model.visual_encoder.visual.conv1.stride[0]  # above 1 with --temporal_downsampling
        self.slots = -(-model.num_frames // self.frames_per_slot)
        self.width, self.glance_width = model.text_width, self.frames_per_slot * THUMBNAIL_WIDTH
        self.prompt_ids = model.tokenizer(model.prompt).input_ids  # Upstream's tokenizer adds [CLS] and no [SEP].

    def copy_generator(self, layers: int | None) -> Generator:
        """`layers` cuts only the decoder: one universal layer reads the video into latents, and the last reads back."""
        small = copy_with_ties(self.large, self.model)
        if layers is not None:
            del small.text_decoder.bert.encoder.layer[layers:]
        return small

    def prompts(self, batch: Batch) -> Tensor:
        return batch.slots.new_tensor(self.prompt_ids).expand(len(batch), -1)

    def probe(self, batch: Batch) -> Probe:
        """The decoder's first cross-attention, summed over the prompt's rows.

        The paper sums over the caption, which leaks the label into training and is not there at inference.
        """
        ids = self.prompts(batch)
        counted = torch.ones_like(ids)
        if self.probe_with_caption and "caption" in batch.extras:
            ids, counted = batch.extras["caption"], batch.extras["caption_mask"]
        memory = batch.extras[MEMORY] if MEMORY in batch.extras else self.large.memory(batch, fused=True)
        bert = self.large.text_decoder.bert
        layer = bert.encoder.layer[0]
        causal = bert.get_extended_attention_mask(counted, ids.shape, ids.device, is_decoder=True)
        text = layer.attention(bert.embeddings(ids), causal)[0]
        cross = layer.crossattention.self
        rows = attention_rows(cross.query(text), memory, cross.key, cross.num_attention_heads)
        return Probe(_by_slot((rows * counted[..., None]).sum(1), batch), _by_slot(memory, batch))

    def loss(self, generator: nn.Module, batch: Batch) -> CaptionLoss:
        assert isinstance(generator, Generator)
        scored = []

        def decode(original: Callable[..., Any], *args: Any, labels: Tensor, **kwargs: Any) -> Any:
            output = original(*args, **kwargs)
            scored.append((output.logits[:, :-1], labels[:, 1:]))
            return output

        with Hooks() as hooks:
            universal = hooks.record(generator.text_encoder)
            hooks.wrap(generator.text_decoder, "forward", decode)
            generator(batch)
        ((logits, labels),) = scored
        losses = nn.functional.cross_entropy(
            logits.flatten(0, 1).float(), labels.flatten(), ignore_index=_IGNORED, reduction="none"
        )
        last = _by_slot(universal[0].last_hidden_state, batch)
        return CaptionLoss(losses.view_as(labels).sum(1), (labels != _IGNORED).sum(1), batch.tokens, last)

    def generate(self, generator: nn.Module, batch: Batch, **options: Any) -> Sequence[list[int]]:
        assert isinstance(generator, Generator)
        return self.search(generator, batch, **options)


def _sequence(batch: Batch) -> Tensor:
    return torch.cat([batch.extras["cls"], batch.tokens.flatten(1, 2)], dim=1)


def _by_slot(sequence: Tensor, batch: Batch) -> Tensor:
    return sequence[:, 1:].unflatten(1, batch.tokens.shape[1:3])
