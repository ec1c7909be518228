"""The memory that training takes on each GPU, from the counts that `counting.py` wrote. No GPU has confirmed it."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mams_patches.files import read_record
from mams_patches.training.settings import TrainSettings
from mams_tools.train.planning import Plan

FORMAT = 1
COUNTS = Path(__file__).with_name("counts.json")
HOW = (
    "It adds the weights, gradients and optimiser state, from the counted parameters, to the peak of the tensors in "
    "one forward and backward pass, counted on a CPU with the costliest routing. In half precision the range is from "
    "all of those tensors halved to none. It leaves out CUDA's context, the allocator's slack, the buffers between "
    "ranks, and captioning. Of your --set it follows only the batch, ranks, engine, precision and frames."
)


@dataclass(frozen=True)
class Estimate:
    parameters: int
    videos: int
    """In a micro-batch."""
    state_gigabytes: float
    low_gigabytes: float
    high_gigabytes: float


def estimate(plan: Plan) -> Estimate | None:
    """None where no model of this size and these frames was counted."""
    settings, mams = plan.settings, plan.mams
    method = "baseline" if mams is None else "mams-learned" if mams.adaptive or mams.router == "learned" else "mams"
    counted = _counts().get(count_name(plan.backbone, settings.frames, method))
    if plan.size != "paper" or counted is None:
        return None
    parameters = counted["parameters"] - (counted["small_parameters"] if mams and mams.share_weights else 0)
    videos = micro_batch(settings)
    state, activations = parameters * bytes_per_parameter(settings), videos * counted["bytes_per_video"]
    least = activations if settings.precision == "fp32" else activations / 2
    return Estimate(parameters, videos, *(round(size / 1e9, 1) for size in (state, state + least, state + activations)))


def bytes_per_parameter(settings: TrainSettings) -> float:
    """Its weight, gradient and Adam's two moments. DeepSpeed steps an fp32 copy of a halved or sharded weight."""
    stage = settings.zero_stage if settings.engine == "deepspeed" else 2 if settings.engine == "fairscale" else 0
    is_halved = settings.engine == "deepspeed" and settings.precision != "fp32"
    weight = 2 if is_halved else 4
    optimiser = 8 + (8 if settings.engine == "deepspeed" and (is_halved or stage) else 0)
    return weight + weight / (settings.nproc if stage == 2 else 1) + optimiser / (settings.nproc if stage else 1)


def micro_batch(settings: TrainSettings) -> int:
    return settings.batch_size // settings.nproc // settings.accumulation


def count_name(backbone: str, frames: int, method: str) -> str:
    return f"{backbone}, {frames} frames, {method}"


@functools.cache
def _counts() -> dict[str, Any]:
    return dict(read_record(COUNTS, FORMAT)["counts"])
