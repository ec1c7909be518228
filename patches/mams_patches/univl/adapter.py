"""UniVL's generator, its cross encoder and decoder, for MAMS (the paper's A.2.1). A slot is one frame of one token."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mams_core import Adapter, Batch, CaptionLoss, Probe, attention_rows, copy_with_ties
from mams_patches.hooks import Hooks


class Generator(nn.Module):
    """Stands in as `self` for the two methods of upstream's model that run the cross encoder and the decoder."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.cross: Any = model.cross
        self.decoder: Any = model.decoder
        self.model_class = type(model)

    def _get_cross_output(self, *inputs: Tensor) -> Any:
        return self.model_class._get_cross_output(self, *inputs)

    def forward(self, text: Tensor, video: Tensor, text_mask: Tensor, video_mask: Tensor, *caption: Tensor) -> Tensor:
        """Logits [B, words, vocabulary] for a `caption`'s ids and mask."""
        inputs = (text, video, None, text_mask, video_mask, *caption)
        logits: Tensor = self.model_class._get_decoder_score(self, *inputs, shaped=True)[0]
        return logits


Search = Callable[[Generator, Batch], Sequence[list[int]]]


def as_batch(text: Tensor, video: Tensor, text_mask: Tensor, video_mask: Tensor, **captions: Tensor) -> Batch:
    """From the two encoders' outputs. Upstream's loader gives masks and ids a middle dimension of 1."""
    rows = {name: ids.flatten(0, -2) for name, ids in {"text_mask": text_mask, **captions}.items()}
    return Batch.of(video[:, :, None], video_mask.flatten(0, -2), text=text, **rows)


def generator_inputs(batch: Batch) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return batch.extras["text"], batch.tokens[:, :, 0], batch.extras["text_mask"], batch.valid.long()


class UniVLAdapter(Adapter):
    large: Generator

    def __init__(self, model: Any, search: Search) -> None:
        self.model, self.search = model, search
        self.large = Generator(model)
        self.slots = model.task_config.max_frames
        self.width, self.glance_width = model.cross_config.hidden_size, model.task_config.video_dim

    def copy_generator(self, layers: int | None) -> Generator:
        small = copy_with_ties(self.large, self.model)
        if layers is not None:
            del small.cross.encoder.layer[layers:]
            del small.decoder.decoder.layer[layers:]
        return small

    def probe(self, batch: Batch) -> Probe:
        """The CLS row of the cross encoder's first layer. Its text is the transcript, never the caption."""
        text, video, text_mask, video_mask = generator_inputs(batch)
        words = text.shape[1]
        visible = torch.cat([text_mask, video_mask], dim=1)
        is_video = (torch.arange(visible.shape[1], device=visible.device) >= words).long().expand_as(visible)
        inputs = self.large.cross.embeddings(torch.cat([text, video], dim=1), is_video)
        layer = self.large.cross.encoder.layer[0].attention.self
        rows = attention_rows(layer.query(inputs[:, :1]), inputs, layer.key, layer.num_attention_heads, visible.bool())
        return Probe(rows[:, 0, words:, None], inputs[:, words:, None])

    def loss(self, generator: nn.Module, batch: Batch) -> CaptionLoss:
        assert isinstance(generator, Generator)
        with Hooks() as hooks:
            first, last = hooks.record(generator.cross.embeddings), hooks.record(generator.cross.encoder.layer[-1])
            logits = generator(*generator_inputs(batch), batch.extras["caption"], batch.extras["caption_mask"])
        # Upstream pads the labels with 0 but ignores only -1, so every position counts.
        labels, ignored = batch.extras["labels"], self.model.decoder_loss_fct.ignore_index
        losses = nn.functional.cross_entropy(
            logits.flatten(0, 1).float(), labels.flatten(), ignore_index=ignored, reduction="none"
        )
        video = slice(batch.extras["text"].shape[1], None)
        return CaptionLoss(
            losses.view_as(labels).sum(1), (labels != ignored).sum(1), first[0][:, video, None], last[0][:, video, None]
        )

    def generate(self, generator: nn.Module, batch: Batch, **options: Any) -> Sequence[list[int]]:
        assert isinstance(generator, Generator)
        return self.search(generator, batch, **options)
