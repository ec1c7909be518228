"""The smallest captioner that MAMS can be attached to. It is also the worked example of docs/architecture.md."""

import torch
from torch import nn

from mams_core import Adapter, Batch, CaptionLoss, Mams, Probe, attention_rows, copy_with_ties

START, PADDING, WORDS = 1, 0, 11


class Generator(nn.Module):
    """One layer over the video, then each word attends to the result."""

    def __init__(self, width):
        super().__init__()
        self.words = nn.Embedding(WORDS, width)
        self.query, self.key, self.mix = (nn.Linear(width, width) for _ in range(3))
        self.dropout = nn.Dropout(0.0)
        self.head = nn.Linear(width, WORDS)

    def forward(self, tokens, valid, ids):
        last = tokens + self.dropout(self.mix(tokens)).tanh()
        scores = self.query(self.words(ids)) @ self.key(tokens.flatten(1, 2)).mT
        visible = valid.repeat_interleave(tokens.shape[2], dim=1)[:, None]
        weights = scores.masked_fill(~visible, -1e4).softmax(-1) * visible
        return self.head(self.words(ids) + weights @ last.flatten(1, 2)), last


class Captioner(nn.Module):
    def __init__(self, slots, width=8):
        super().__init__()
        self.slots, self.width = slots, width
        self.encoder = nn.Linear(width, width)
        self.generator = Generator(width)

    def encode(self, video, valid, **captions):
        return Batch.of(self.encoder(video), valid, **captions)


class CaptionerAdapter(Adapter):
    def __init__(self, model):
        self.model, self.large = model, model.generator
        self.slots, self.width = model.slots, model.width

    def copy_generator(self, layers):
        return copy_with_ties(self.large, self.model)

    def probe(self, batch):
        start = self.large.dropout(self.large.words(batch.slots.new_full((len(batch), 1), START)))
        visible = batch.valid.repeat_interleave(batch.tokens.shape[2], dim=1)
        rows = attention_rows(self.large.query(start), batch.tokens.flatten(1, 2), self.large.key, 1, visible)
        return Probe(rows.view(batch.tokens.shape[:3]), batch.tokens)

    def loss(self, generator, batch):
        ids = batch.extras["caption"]
        logits, last = generator(batch.tokens, batch.valid, ids[:, :-1])
        losses = nn.functional.cross_entropy(logits.float().mT, ids[:, 1:], ignore_index=PADDING, reduction="none")
        return CaptionLoss(losses.sum(1), (ids[:, 1:] != PADDING).sum(1), batch.tokens, last, logits.unbind())

    def generate(self, generator, batch):
        ids = batch.slots.new_full((len(batch), 1), START)
        for _ in range(4):
            ids = torch.cat([ids, generator(batch.tokens, batch.valid, ids)[0][:, -1:].argmax(-1)], dim=1)
        return ids.tolist()


def with_mams(model, config):
    model.mams = Mams(CaptionerAdapter(model), config)
    return model
