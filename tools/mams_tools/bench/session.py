"""Setting up a model and its input for the benchmark."""

import functools
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from mams_patches import ranks
from mams_patches.backbone import load_backbone
from mams_patches.models.options import Loading
from mams_patches.models.precision import choose_device, computing_in, run_precision
from mams_patches.sources import checkout_for
from mams_patches.training.engines import check_engine
from mams_tools.bench import inference, training
from mams_tools.bench.meters import hardware
from mams_tools.runs.creation import create_run
from mams_tools.runs.planning import Request, make_plan

_TRAINING_VIDEOS = 2  # the fewest that can be routed half and half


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
            captioner.autocast = functools.partial(computing_in, precision, device)
            captioner.fix_length(backbone.bench_steps)
            result = inference.compare(captioner, mams, next(iter(captioner.load(clips[:videos]))), repeats, brief)
            result["training_step"] = None
            if with_training:
                captioner.fast = False
                loaded = next(iter(captioner.load(clips, with_captions=True)))
                step = training.compare(captioner, mams, loaded, repeats, trained)
                result["training_step"] = step | {"videos": count, "precision": trained}
    conditions = {"backbone": name, "size": size, "frames": plan.settings.frames, "videos": videos, "repeats": repeats}
    conditions |= {"precision": precision, "weights": "random", "fixed_steps": backbone.bench_steps}
    return {**conditions, "hardware": hardware(), **result}
