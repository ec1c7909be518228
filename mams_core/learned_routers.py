"""Our routers: they predict whether a small module would caption a video about as well as the large one."""

import torch
from torch import Tensor, nn

from mams_core.adapter import Batch

_HIDDEN = 64


class LearnedRouter(nn.Module):
    """Reads the sorted slot scores and the mean of the dropped tokens. No gradient leaves it."""

    def __init__(self, slots: int, width: int) -> None:
        super().__init__()
        self.hidden = nn.Linear(slots + width, _HIDDEN)
        self.logit = nn.Linear(_HIDDEN, 1)

    def forward(self, batch: Batch, scores: Tensor, kept: Tensor) -> Tensor:
        """The log-odds [B] that the `kept` [B, T] slots are enough."""
        dropped = batch.valid & ~kept
        per_slot = torch.where(dropped[..., None], batch.tokens.detach().mean(2, dtype=torch.float32), 0.0)
        mean_dropped = per_slot.sum(1) / dropped.sum(-1, keepdim=True).clamp_min(1)
        # Times n, so that a slot's score is near 1 however long the video is.
        ranked = scores.detach().sort(descending=True).values * batch.valid.sum(-1, keepdim=True)
        features = torch.cat([ranked, mean_dropped], dim=-1).to(self.hidden.weight.dtype)
        return self.logit(nn.functional.gelu(self.hidden(features))).squeeze(-1).float()


class GlanceRouter(nn.Module):
    """Before the encoder. From a glance, it learns which frames to keep and whether they are enough.

    One loss teaches both. A slot's worth adds to the log-odds that a selection with it is enough.

    Training draws the kept slots at random, in favour of the worthy ones, so that every slot gets tried.
    """

    def __init__(self, slots: int, width: int) -> None:
        super().__init__()
        self.slot = nn.Linear(width, 1, bias=False)
        nn.init.zeros_(self.slot.weight)  # Untrained, it keeps the slots that `mams-glance` does.
        self.hidden = nn.Linear(slots, _HIDDEN)
        self.logit = nn.Linear(_HIDDEN, 1)

    def worth(self, embeddings: Tensor, valid: Tensor) -> Tensor:
        """[B, T], from how each slot differs from the rest of its video. It sums to 0 over a video."""
        unit = nn.functional.normalize(embeddings.detach().float(), dim=-1) * valid[..., None]
        mean = unit.sum(1, keepdim=True) / valid.sum(-1).clamp_min(1)[:, None, None]
        differences = (unit - mean) * unit.shape[-1] ** 0.5  # so that their size does not depend on the width
        return self.slot(differences.to(self.slot.weight.dtype)).squeeze(-1).float() * valid

    def forward(self, worth: Tensor, covers: Tensor, kept: Tensor, valid: Tensor) -> Tensor:
        """The log-odds [B] that the `kept` [B, T] slots, which give the others their `covers`, are enough."""
        uncovered = torch.where(valid, 1 - covers, 0.0).sort(descending=True).values
        of_video = self.logit(nn.functional.gelu(self.hidden(uncovered.to(self.hidden.weight.dtype))))
        return of_video.squeeze(-1).float() + (worth * kept).sum(-1) / kept.sum(-1).clamp_min(1)


def router_loss(logits: Tensor, losses: Tensor, usable: Tensor, margin: float) -> Tensor:
    """Cross-entropy of `logits` [B, M] against "within `margin` of the large module" over the `usable` [B] videos.

    `losses` [B, M + 1] is each module's loss per caption token.
    """
    good_enough, counted = (losses[:, :-1] <= losses[:, -1:] + margin).float(), usable[:, None]
    finite = torch.where(counted, logits, 0.0)  # Indexing by a mask would wait for the device.
    total = nn.functional.binary_cross_entropy_with_logits(finite, good_enough, counted.float(), reduction="sum")
    return total / logits.numel()
