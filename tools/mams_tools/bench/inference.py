"""Captioning the same decoded input in four ways, taking turns."""

import logging
from typing import Any

import torch

from mams_core import Batch, Mams, without_dropout
from mams_patches.hooks import Hooks
from mams_patches.models.captioner import TrainedCaptioner
from mams_tools.bench.meters import TensorMemory, flop_counter, spread, timed

log = logging.getLogger(__name__)
VARIANTS = {"upstream": None, "fast": None, "fast-large": "large", "fast-small": "small"}
"""Each one's module, to which the router sends every video once it has scored it. None leaves the router out."""


def caption(captioner: TrainedCaptioner, mams: Mams, loaded: Any, variant: str) -> tuple[list[str], dict[str, float]]:
    """The captions, and the seconds of each stage."""
    captioner.fast = variant != "upstream"
    seconds, generator = {"route": 0.0}, captioner.adapter.large
    with timed(seconds, "encode"), captioner.autocast():
        batch = captioner.encode(loaded)
    if (module := VARIANTS[variant]) is not None:
        mams.configure_inference(module=mams.config.module_names[0] if module == "small" else module)
        with timed(seconds, "route"), captioner.autocast():
            _, ((index, _, batch),) = mams.dispatch(batch)
        generator = mams.generators[index]
    assert isinstance(batch, Batch)
    with timed(seconds, "generate"), captioner.autocast():
        captions = captioner.adapter.generate(generator, batch)
    return [captioner.text(each) for each in captions], seconds | {"total": sum(seconds.values())}


def compare(captioner: TrainedCaptioner, mams: Mams, loaded: Any, repeats: int) -> dict[str, Any]:
    variants: dict[str, dict[str, Any]] = {}
    timings: dict[str, list[dict[str, float]]] = {name: [] for name in VARIANTS}
    with torch.no_grad(), without_dropout(captioner.model), Hooks() as hooks:
        for parameter in captioner.model.parameters():
            if parameter.requires_grad:  # The FLOP counter fails on a view of such a parameter under `no_grad`.
                hooks.callback(parameter.requires_grad_(False).requires_grad_, True)
        for name in VARIANTS:
            log.info("warming up and counting: %s", name)
            with flop_counter() as flops, TensorMemory() as memory:
                captions, _ = caption(captioner, mams, loaded, name)
            variants[name] = {"captions": captions, "flops": flops.get_total_flops(), "peak_memory_bytes": memory.peak}
        hooks.close()  # Autocast keeps its copy of a weight only if that requires a gradient.
        for repeat in range(repeats):
            log.info("timing: round %d of %d", repeat + 1, repeats)
            for name in VARIANTS:
                timings[name].append(caption(captioner, mams, loaded, name)[1])
    for name, rounds in timings.items():
        variants[name]["seconds"] = {stage: spread([each[stage] for each in rounds]) for stage in rounds[0]}

    upstream, fast, large = (variants[name] for name in ("upstream", "fast", "fast-large"))
    speedups = [
        slow["total"] / quick["total"] for slow, quick in zip(timings["upstream"], timings["fast"], strict=True)
    ]
    return {
        "speedup": spread(speedups)["median"],
        "speedup_spread": spread(speedups),
        "routing_overhead": large["flops"] / fast["flops"] - 1,
        "routing_time_overhead": spread(
            [each["route"] / (each["total"] - each["route"]) for each in timings["fast-large"]]
        ),
        "captions_equal": upstream["captions"] == fast["captions"] == large["captions"],
        "variants": variants,
    }
