"""Choosing frames before the encoder, from a glance: a cheap embedding of each. This is ours, not the paper's.

The selectors take `likeness` [B, T, T], `valid` [B, T] and the module's `size` T', and give the kept slots [B, T].
Padding comes last, and a clip with fewer than T' slots keeps them all.
"""

import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor, nn

from mams_core.adapter import Batch
from mams_core.routing import choose_module

_TIE_BREAK = 1e-3


@dataclass(frozen=True)
class Glance:
    """Videos that have not been encoded yet. `Mams` takes it in place of a `Batch` under `mams-glance`."""

    embeddings: Tensor
    """[B, T, G]"""
    valid: Tensor
    """[B, T], false for padding."""
    encode: Callable[[Tensor, Tensor], Batch]
    """Runs the encoder on `slots` [b, T'] of the videos `rows` [b], and on nothing else: `encode(rows, slots)`.

    For ZeRO, it must use the same parameters in the same order at every T'. Their gradients then arrive in one order
    on every rank, however many modules have videos there.
    """

    def __len__(self) -> int:
        return len(self.embeddings)


def likeness(embeddings: Tensor) -> Tensor:
    """The cosine [B, T, T] of each pair of slots, in fp32."""
    with torch.autocast(embeddings.device.type, enabled=False):
        unit = nn.functional.normalize(embeddings.detach().float(), dim=-1)
        if unit.is_cuda:  # TF32's error is as large as the tie break.
            unit = unit.double()
        return (unit @ unit.mT).float().clamp(-1, 1)


def cover(likeness: Tensor, kept: Tensor, valid: Tensor) -> Tensor:
    """Each slot's cosine [B, T] to the nearest kept one. Padding scores 0."""
    return likeness.masked_fill(~kept[:, None], -1).amax(-1) * valid


def coverage(covers: Tensor, valid: Tensor) -> Tensor:
    """f̃ [B]: the mean cover of a video's slots."""
    return covers.sum(-1) / valid.sum(-1).clamp_min(1)


def select_cover(likeness: Tensor, valid: Tensor, size: int) -> Tensor:
    """One slot after another, each time the one that raises the coverage most. It finds a brief event."""
    kept = torch.zeros_like(valid)
    for _ in range(size):
        totals = (torch.maximum(likeness, cover(likeness, kept, valid)[:, None]) * valid[:, None]).sum(-1)
        kept = kept.scatter(1, totals.masked_fill(kept | ~valid, -torch.inf).argmax(-1, keepdim=True), True)
    return kept & valid


def select_spans(likeness: Tensor, valid: Tensor, size: int, bonus: Tensor | float = 0) -> Tensor:
    """From each of T' equal spans, the slot most like the others there. It stays close to even spacing.

    `bonus` [B, T] is added to each slot's claim.
    """
    places = torch.arange(valid.shape[1], device=valid.device)
    spans = ((2 * places + 1) * size // (2 * valid.sum(-1, keepdim=True).clamp_min(1))).masked_fill(~valid, -1)
    together = spans[:, :, None] == spans[:, None]
    inside = (likeness * (together & (places[:, None] != places))).sum(-1)
    outside = (likeness * (~together & valid[:, None])).mean(-1)
    # Two slots are always as like each other. The one less like the rest of the video then adds more.
    scores = (inside - _TIE_BREAK * outside + bonus)[:, None].masked_fill(~together, -torch.inf)
    return (scores.argmax(-1) == places) & valid


def select_even(likeness: Tensor, valid: Tensor, size: int) -> Tensor:
    """The middle of each of T' equal spans: the control, which ignores the glance."""
    middles = (2 * torch.arange(size, device=valid.device) + 1) * valid.sum(-1, keepdim=True) // (2 * size)
    return torch.zeros_like(valid).scatter(1, middles, True) & valid


def select_random(noise: Tensor, valid: Tensor, size: int) -> Tensor:
    """The slots with the most `noise` [B, T]: the control that `random_frames` asks for."""
    return torch.zeros_like(valid).scatter(1, noise.masked_fill(~valid, -torch.inf).topk(size).indices, True) & valid


SELECTORS = {"cover": select_cover, "spans": select_spans, "even": select_even}


def threshold_for_budget(coverages: Tensor, sizes: Sequence[int], budget: float) -> float:
    """The highest λ at which videos with `coverages` [N, M] read at most `budget` slots on average.

    `sizes` are the slots of the M small modules and of the large one.
    """
    values = coverages[coverages.isfinite()].unique().tolist()
    # Halfway between two videos, so that rounding errors cannot move either across.
    candidates = [-2.0, *((low + high) / 2 for low, high in pairwise(values)), 1.0]

    def mean_slots(threshold: float) -> float:
        return torch.tensor(sizes)[choose_module(coverages, torch.tensor(threshold))].sum().item() / len(coverages)

    return float(candidates[max(bisect.bisect_right(candidates, budget, key=mean_slots) - 1, 0)])
