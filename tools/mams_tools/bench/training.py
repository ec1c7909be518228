"""A training step of the baseline against one of MAMS that sends half of the batch to the small module."""

import logging
from typing import Any

import torch

from mams_core import Mams
from mams_patches import ranks
from mams_patches.hooks import Hooks
from mams_patches.models.captioner import TrainedCaptioner
from mams_patches.training.engines.native import autocast
from mams_tools.bench.meters import spread, timed

log = logging.getLogger(__name__)


def compare(captioner: TrainedCaptioner, mams: Mams, loaded: Any, repeats: int, precision: str) -> dict[str, Any]:
    """Forward, backward and a fused AdamW update, at a rate of 0 so that every round has the same weights."""
    model = captioner.model.train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.0, fused=True)
    scaler = torch.GradScaler(ranks.device().type, enabled=precision == "fp16")
    small: list[float] = []
    mams.register_forward_hook(lambda _, __, losses: small.append(1 - losses.trained[:, -1].float().mean().item()))
    rounds: list[dict[str, float]] = []
    for repeat in range(repeats + 1):
        log.info("training step: %s", f"round {repeat} of {repeats}" if repeat else "warming up")
        rounds.append({})
        for method in ("baseline", "mams"):
            with Hooks() as hooks:
                if method == "baseline":
                    hooks.replace(model, "mams", None)
                with timed(rounds[-1], method):
                    with autocast(precision):
                        loss = captioner.loss(loaded)
                    scaler.scale(loss).backward()
                    scaler.step(optimizer)
                    scaler.update()
                    optimizer.zero_grad()
    return {
        "seconds": {method: spread([each[method] for each in rounds[1:]]) for method in rounds[0]},
        "ratio": spread([each["mams"] / each["baseline"] for each in rounds[1:]]),
        "small_share": sum(small) / len(small),
    }
