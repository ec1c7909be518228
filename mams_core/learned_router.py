"""Our router: it predicts whether a small module would caption a video about as well as the large one."""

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


def router_loss(logits: Tensor, losses: Tensor, usable: Tensor, margin: float) -> Tensor:
    """Cross-entropy of `logits` [B, M] against "within `margin` of the large module" over the `usable` [B] videos.

    `losses` [B, M + 1] is each module's loss per caption token.
    """
    good_enough, counted = (losses[:, :-1] <= losses[:, -1:] + margin).float(), usable[:, None]
    finite = torch.where(counted, logits, 0.0)  # Indexing by a mask would wait for the device.
    total = nn.functional.binary_cross_entropy_with_logits(finite, good_enough, counted.float(), reduction="sum")
    return total / logits.numel()
