"""A model with random weights: captioning the same decoded input in several ways, taking turns, and a training step."""

import logging
import tempfile
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mams_core import Batch, Glance, Mams, MamsConfig, without_dropout
from mams_patches import ranks
from mams_patches.backbone import load_backbone
from mams_patches.hooks import Hooks
from mams_patches.models.captioner import Captioner
from mams_patches.models.options import Loading
from mams_patches.models.precision import choose_device, computing_in, run_precision
from mams_patches.training.engines import check_engine
from mams_patches.training.engines.native import autocast
from mams_patches.upstream.patched_copy import checkout_for
from mams_tools.bench.meters import TensorMemory, counted, flop_counter, hardware, spread, timed
from mams_tools.train.creation import create_run
from mams_tools.train.planning import Request, make_plan

log = logging.getLogger(__name__)
_TRAINING_VIDEOS = 2  # the fewest that can be routed half and half
VARIANTS = {"upstream": None, "fast": None, "fast-large": "large", "fast-small": "small", "glance-small": "small"}
"""Each one's module, to which the router sends every video once it has scored it. None leaves the router out."""
_BRIEF = ("upstream", "fast", "glance-small")
Meter = Callable[[dict[str, float], str], AbstractContextManager[None]]


def run_bench(
    name: str,
    size: str,
    videos: int,
    repeats: int,
    with_training: bool,
    settings: Mapping[str, Any],
    checkout: Path | None,
    brief: bool = False,
) -> dict[str, Any]:
    """The setting `precision` holds for captioning too. Without it, each is as the recipe's run would have it."""
    backbone, patched = load_backbone(name), checkout_for(name, checkout)
    asked = settings.get("precision", "auto")
    if asked == "int8":  # Nothing trains in it.
        backbone.settings_of(Loading(precision=asked), name)
        settings = {key: value for key, value in settings.items() if key != "precision"}
    count = max(videos, _TRAINING_VIDEOS)
    fixed = {
        "from_scratch": True,
        "cache_frames": False,
        "eval_batch_size": count,
        "small_share": 0.5,
        "history": count,
    }
    chosen = {**(backbone.bench_settings if size == "paper" else {}), **fixed, **settings}
    with tempfile.TemporaryDirectory() as temporary:
        folder, random = Path(temporary), np.random.default_rng(0)
        request = Request(folder / "run", folder / "no-manifest", name, "mams", size, settings=chosen)
        plan = make_plan(request)
        check_engine(plan.settings)
        device, trained = choose_device("auto"), plan.settings.precision
        precision = run_precision(asked, trained, device)
        clips = [backbone.bench_clip(plan.settings, folder / f"clip{index}", random) for index in range(count)]
        run = create_run(request, plan, clips, data_digest="")
        ranks.start_process_group()
        with backbone.open(run, patched) as captioner:
            mams = captioner.mams
            assert mams is not None
            captioner.autocast = partial(computing_in, precision, device)
            captioner.fix_length(backbone.bench_steps)
            result = compare_captioning(captioner, mams, next(iter(captioner.load(clips[:videos]))), repeats, brief)
            result["training_step"] = None
            if with_training:
                captioner.fast = False
                loaded = next(iter(captioner.load(clips, with_captions=True)))
                step = compare_training(captioner, mams, loaded, repeats, trained)
                result["training_step"] = step | {"videos": count, "precision": trained}
    conditions = {"backbone": name, "size": size, "frames": plan.settings.frames, "videos": videos, "repeats": repeats}
    conditions |= {"precision": precision, "weights": "random", "fixed_steps": backbone.bench_steps}
    return {**conditions, "hardware": hardware(), **result}


def caption(
    captioner: Captioner, mams: Mams, loaded: Any, variant: str, meter: Meter = timed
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


def compare_captioning(captioner: Captioner, mams: Mams, loaded: Any, repeats: int, brief: bool) -> dict[str, Any]:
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


def compare_training(captioner: Captioner, mams: Mams, loaded: Any, repeats: int, precision: str) -> dict[str, Any]:
    """A step of the baseline against one of MAMS that sends half of the batch to the small module.

    It is forward, backward and a fused AdamW update, at a rate of 0 so that every round has the same weights.
    """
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
