"""Differences, and how much of one rounding may explain."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from mams_patches.upstream.recording import Recording
from mams_tools.train.update_check import norm

_LOSS_TOLERANCE = 1e-5
_GRADIENT_TOLERANCE = {"cpu": 1e-4, "cuda": 1e-3}  # A GPU adds up gradients in an order that changes between runs.
_NOISE_FLOOR = 1e-2  # of the whole gradient. That of a key's bias is nothing but rounding.
_NUDGE, _NUDGES = 1e-4, 2

Captions = tuple[Sequence[str], Sequence[str]]
"""Ours, and the reference's."""


@dataclass(frozen=True)
class Check:
    name: str
    against: str
    difference: float
    tolerance: float
    note: str = ""

    @property
    def passed(self) -> bool:
        """False for a difference that is not a number."""
        return self.difference <= self.tolerance


def compare_losses(ours: Recording, theirs: Recording, against: str) -> Check:
    found, expected = ours.losses[0], theirs.losses[0]
    return Check("loss", against, abs(found - expected) / max(abs(expected), 1), _LOSS_TOLERANCE, f"{found:.6g}")


def compare_gradients(ours: Mapping[str, Tensor], theirs: Mapping[str, Tensor], against: str, device: str) -> Check:
    """By the worst tensor. A missing gradient counts as zero."""
    zero, errors = torch.zeros(()), {}
    floor = _NOISE_FLOOR * norm(theirs.values()) or math.nan
    for name in sorted({*ours, *theirs}):
        found, expected = ours.get(name, zero), theirs.get(name, zero)
        fits = found.shape == expected.shape or name not in ours or name not in theirs
        errors[name] = norm([found - expected]) / (norm([expected]) + floor) if fits else math.inf
    worst = max(errors, key=lambda name: math.inf if math.isnan(errors[name]) else errors[name])
    note = f"{len(errors)} tensors" + (f", most in {worst}" if errors[worst] else "")
    return Check("gradients", against, errors[worst], _GRADIENT_TOLERANCE[device], note)


def compare_captions(name: str, against: str, captions: Captions, nudged: Callable[[], Captions] | None) -> Check:
    """Counts the clips that differ. Rounding can break a tie between two words either way, but not after a nudge too.

    `nudged` nudges the weights of both sides alike, and captions again.
    """
    first = differing = _differing(captions)
    for _ in range(_NUDGES):
        if differing and nudged is not None:
            differing = differing & _differing(nudged())
    ours, theirs = captions
    note = f"{len(theirs)} clips, {len(set(theirs))} distinct"
    if ties := len(first - differing):
        note += f", {ties} tied"
    if differing:
        note += f", {ours[min(differing)]!a:.50} for {theirs[min(differing)]!a:.50}"
    return Check(name, against, len(differing), 0, note)


@torch.no_grad()
def nudge(weights: Iterable[Tensor], random: torch.Generator) -> None:
    """Change each weight by far more than rounding does, and by too little to change what the model knows."""
    for each in weights:
        if each.is_floating_point():
            each.mul_(1 + _NUDGE * torch.randn(each.shape, generator=random).to(each.device))


def _differing(captions: Captions) -> set[int]:
    return {place for place, (ours, theirs) in enumerate(zip(*captions, strict=True)) if ours != theirs}
