"""Our router before the encoder. From a glance, it learns which frames to keep and whether they are enough."""

import torch
from torch import Tensor, nn

_HIDDEN = 64


class GlanceRouter(nn.Module):
    """One loss teaches both. A slot's worth adds to the log-odds that a selection with it is enough.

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
