"""`mams train --dry-run`."""

import os
import tempfile
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from mams_patches import ranks
from mams_patches.backbone import load_backbone
from mams_patches.data.manifest import Clip
from mams_patches.errors import UserError
from mams_patches.models.hub import NotDownloaded, without_downloads
from mams_patches.runs.checkpoints import list_checkpoints
from mams_patches.runs.folder import Run, open_run
from mams_patches.runs.layout import is_run
from mams_patches.series.checkouts import find_checkout, upstream_names
from mams_patches.series.patching import patch_status
from mams_patches.sources import checkout_for
from mams_patches.training.engines import check_engine
from mams_patches.training.run_trainer import updates_per_epoch
from mams_tools.runs import data
from mams_tools.runs.creation import create_run, require_unused
from mams_tools.runs.planning import Plan, Request, check_same_run, make_plan, retuned
from mams_tools.runs.training import require_same_clips, usable_clips


def preview(request: Request) -> dict[str, Any]:
    """Refuse what `train` would refuse before it builds the model, and say what it would do."""
    run = retuned(request, open_run(request.out)) if request.resume and is_run(request.out) else None
    plan, manifest = _resumed_plan(request, run) if run else _new_plan(request)
    load_backbone(plan.backbone)
    check_engine(plan.settings)
    if plan.size == "paper":
        ranks.check_gpu_for_paper_size()
    checkout = _checked_checkout(plan.backbone, request.checkout)
    train, val = usable_clips(plan.backbone, plan.settings.model_copy(update={"cache_frames": False}), manifest)
    per_epoch = updates_per_epoch(plan.settings, train)
    if run:
        require_same_clips(run, manifest, [*train, *val])
    saved = list_checkpoints(run) if run else []
    settings, weights, unchecked = (run.settings, run.weights, None) if run else _fitted(request, plan, train, val)
    if saved:
        weights = str(saved[-1].weights)
    origin = f"{weights}, from the Hugging Face hub" if weights and not Path(weights).is_absolute() else weights
    return {
        "dry_run": True,
        "run": str(request.out.resolve()),
        **{name: getattr(plan, name) for name in ("backbone", "method", "size", "seed")},
        "weights": weights,
        "weights_from": origin or "random",
        "checkout": checkout,
        "manifest": str(manifest.resolve()),
        "train_clips": len(train),
        "val_clips": len(val),
        "sample_unit": plan.settings.sample_unit,
        "steps": plan.settings.steps or plan.settings.epochs * per_epoch,
        "steps_per_epoch": per_epoch,
        "steps_done": saved[-1].step if saved else 0,
        "accumulation": plan.settings.accumulation,
        "settings": settings,
        "mams": plan.mams and asdict(plan.mams),
        "unchecked": unchecked,
    }


def _new_plan(request: Request) -> tuple[Plan, Path]:
    require_unused(request.out)
    if request.data is None:
        raise UserError("a new run needs --data MANIFEST; `mams prepare` makes one")
    above = next(folder for folder in request.out.resolve().parents if folder.exists())
    if not (above.is_dir() and os.access(above, os.W_OK | os.X_OK)):
        raise UserError(f"{above} is not a folder that you can write to; choose another --out")
    return make_plan(request), request.data


def _resumed_plan(request: Request, run: Run) -> tuple[Plan, Path]:
    check_same_run(request, run)
    settings = load_backbone(run.backbone).settings(run)
    return Plan(run.backbone, run.method, run.size, run.seed, settings, run.mams, None), request.data or run.manifest()


def _checked_checkout(backbone: str, explicit: Path | None) -> Path | None:
    if backbone not in upstream_names():
        return checkout_for(backbone, explicit)
    found = patch_status(backbone, find_checkout(backbone, explicit))
    found.require_patchable()
    return found.checkout


def _fitted(
    request: Request, plan: Plan, train: Sequence[Clip], val: Sequence[Clip]
) -> tuple[dict[str, Any], str | None, str | None]:
    """The settings as the weights and clips decide them, the weights, and a model that was missing for that."""
    try:
        with tempfile.TemporaryDirectory() as scratch, without_downloads():
            draft = create_run(replace(request, out=Path(scratch, "run")), plan, train, data.digest([*train, *val]))
        return draft.settings, draft.weights, None
    except NotDownloaded as missing:
        weights = request.weights or load_backbone(plan.backbone).default_weights(plan.settings)
        if weights is not None and Path(weights).exists():
            weights = str(Path(weights).resolve())
        return plan.settings.model_dump(mode="json"), weights, str(missing)
