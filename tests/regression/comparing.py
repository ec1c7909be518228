"""Comparing two recordings on a CPU, more strictly than `mams regress` can on any device."""

import torch


def assert_identical(ours, baseline):
    assert ours.losses == baseline.losses
    assert ours.gradients.keys() == baseline.gradients.keys()
    assert all(torch.equal(ours.gradients[name], gradient) for name, gradient in baseline.gradients.items())
    assert ours.captions == baseline.captions


def largest_gap(ours, baseline):
    """Over the first step's loss and gradients. A missing gradient counts as zero, so a small module's must be."""
    gaps = [abs(ours.losses[0] - baseline.losses[0])]
    for name in ours.gradients.keys() | baseline.gradients.keys():
        gaps.append((ours.gradients.get(name, 0) - baseline.gradients.get(name, 0)).abs().max().item())
    assert all(gap == gap for gap in gaps)
    return max(gaps)


def assert_meaningful(baseline):
    """Two models that say the same of every video would agree whatever the patch did."""
    assert len(set(baseline.captions)) > 1
    assert any(gradient.any() for gradient in baseline.gradients.values())
