"""Captioning the same decoded input in several ways, taking turns."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from mams_core import Batch, Glance, Mams, MamsConfig, without_dropout
from mams_patches.hooks import Hooks
from mams_patches.models.captioner import TrainedCaptioner
from mams_tools.bench.meters import TensorMemory, counted, flop_counter, spread, timed

log = logging.getLogger(__name__)
VARIANTS = {"upstream": None, "fast": None, "fast-large": "large", "fast-small": "small", "glance-small": "small"}
"""Each one's module, to which the router sends every video once it has scored it. None leaves the router out."""
_BRIEF = ("upstream", "fast", "glance-small")
Meter = Callable[[dict[str, float], str], AbstractContextManager[None]]


def caption(
    captioner: TrainedCaptioner, mams: Mams, loaded: Any, variant: str, meter: Meter = timed
) -> tuple[list[str], dict[str, float]]:
    """The captions, and what `meter` gives for each stage. A glance belongs to routing."""
    captioner.fast = variant != "upstream"
    stages, generator = {"encode": 0.0, "route": 0.0}, captioner.adapter.large
    with Hooks() as hooks, captioner.autocast():
        hooks.replace(captioner.model, "mams", mams)
        with meter(stages, "route" if mams.config.glances else "encode"):
            batch = captioner.encode(loaded)
        if isinstance(batch, Glance):
            batch = replace(batch, encode=partial(_metered, meter(stages, "encode"), batch.encode))
        if (module := VARIANTS[variant]) is not None:
            mams.configure_inference(module=mams.config.module_names[0] if module == "small" else module)
            with meter(stages, "route"):
                _, ((index, _, batch),) = mams.dispatch(batch)
            if mams.config.glances:  # Its dispatch ran the encoder.
                stages["route"] -= stages["encode"]
            generator = mams.generators[index]
        assert isinstance(batch, Batch)
        with meter(stages, "generate"):
            captions = captioner.adapter.generate(generator, batch)
    return [captioner.text(each) for each in captions], stages | {"total": sum(stages.values())}


def _metered(meter: AbstractContextManager[None], encode: Callable[..., Batch], *chosen: torch.Tensor) -> Batch:
    with meter:
        return encode(*chosen)


def compare(captioner: TrainedCaptioner, mams: Mams, loaded: Any, repeats: int, brief: bool) -> dict[str, Any]:
    """`brief` runs only what the two speed-ups need, and upstream only in the timed rounds."""
    glancing = Mams(captioner.adapter, MamsConfig.for_method("mams-glance", small_frames=mams.config.small_frames))
    ways = {
        name: partial(caption, captioner, glancing if name == "glance-small" else mams, loaded, name)
        for name in (_BRIEF if brief else VARIANTS)
    }
    variants: dict[str, dict[str, Any]] = {
        name: dict.fromkeys(("flops", "encoder_flops", "peak_memory_bytes")) for name in ways
    }
    timings: dict[str, list[dict[str, float]]] = {name: [] for name in ways}
    with torch.no_grad(), without_dropout(captioner.model), Hooks() as hooks:
        for parameter in captioner.model.parameters():
            if parameter.requires_grad:  # The FLOP counter fails on a view of such a parameter under `no_grad`.
                hooks.callback(parameter.requires_grad_(False).requires_grad_, True)
        for name in (name for name in ways if not (brief and name == "upstream")):
            log.info("warming up and counting: %s", name)
            with flop_counter() as counter, TensorMemory() as memory:
                _, flops = ways[name](partial(counted, counter))
            variants[name] = {"flops": int(flops["total"]), "encoder_flops": int(flops["encode"])}
            variants[name]["peak_memory_bytes"] = memory.peak
        hooks.close()  # Autocast keeps its copy of a weight only if that requires a gradient.
        for repeat in range(repeats):
            for name, way in ways.items():
                variants[name]["captions"], seconds = way()
                timings[name].append(seconds)
                log.info("round %d of %d: %s took %.2f s", repeat + 1, repeats, name, seconds["total"])
    for name, rounds in timings.items():
        variants[name]["seconds"] = {stage: spread([each[stage] for each in rounds]) for stage in rounds[0]}
    return {**_ratios(variants, timings), "variants": variants}


def _ratios(variants: dict[str, dict[str, Any]], timings: dict[str, list[dict[str, float]]]) -> dict[str, Any]:
    upstream, fast, glance = (variants[name] for name in _BRIEF)
    ratios: dict[str, Any] = {}
    for key, name in (("speedup", "fast"), ("speedup_glance", "glance-small")):
        rounds = zip(timings["upstream"], timings[name], strict=True)
        speedups = spread([slow["total"] / quick["total"] for slow, quick in rounds])
        ratios |= {key: speedups["median"], f"{key}_spread": speedups}
    large = variants.get("fast-large")
    routing = [each["route"] / (each["total"] - each["route"]) for each in timings.get("fast-large", ())]
    return ratios | {
        "encoder_flops": fast["encoder_flops"],
        "encoder_flops_glance": glance["encoder_flops"],
        "routing_overhead": large["flops"] / fast["flops"] - 1 if large else None,
        "routing_time_overhead": spread(routing) if routing else None,
        "captions_equal": upstream["captions"] == fast["captions"] == (large or fast)["captions"],
    }
