"""Several captions behind one prompt. The video is most of the work, so it is read once for all of them."""

from collections.abc import Sequence

import torch
from torch import Tensor

IGNORED = -100


def packed(videos: Sequence[Sequence[Sequence[int]]]) -> dict[str, Tensor]:
    """Each video's captions, as token ids, in one row: the `labels` [B, L], and each one's `place` in its caption."""
    labels = [torch.tensor([word for caption in captions for word in caption]) for captions in videos]
    places = [torch.tensor([place for caption in captions for place in range(len(caption))]) for captions in videos]
    pad = torch.nn.utils.rnn.pad_sequence
    return {"labels": pad(labels, True, IGNORED), "place": pad(places, True, 0)}


def behind_prompts(ids: Tensor, present: Tensor, labels: Tensor, place: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The ids [B, N], positions [B, N] and visibility [B, N, N] of left-padded prompts with packed captions behind.

    Each caption sees the prompt and itself. It starts with its own copy of the prompt's last token, so the last
    L outputs predict `labels`.
    """
    words = torch.where(place == 0, ids[:, -1:], labels.roll(1, dims=1))
    present = present[:, :-1].bool()
    positions = torch.cat([(present.cumsum(-1) - 1).clamp_min(0), present.sum(-1, keepdim=True) + place], dim=1)
    # 0 for the prompt, -1 for its padding, and then each caption's number.
    owner = torch.cat([present.long() - 1, (place == 0).cumsum(-1)], dim=1)
    order = torch.arange(owner.shape[1], device=owner.device)
    visible = (order <= order[:, None]) & ((owner[:, None] == 0) | (owner[:, None] == owner[..., None]))
    return torch.cat([ids[:, :-1], words], dim=1), positions, visible
