"""Whether one of upstream's own checkpoints scores here what upstream's README says that it does."""

import functools
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from mams_patches.backbone import load_backbone
from mams_patches.data.manifest import Clip, read_manifest
from mams_patches.errors import UserError
from mams_patches.files import write_json_lines
from mams_patches.models.captioning import Prediction, predict
from mams_patches.models.source import without
from mams_patches.runs.folder import Run
from mams_patches.scoring import METRICS, score
from mams_patches.sources import checkout_for
from mams_tools.reproduce.catalog import catalog
from mams_tools.reproduce.report.scores import upstream_references
from mams_tools.runs import data
from mams_tools.runs.creation import create_run
from mams_tools.runs.launch import check_rank_count, run_on_ranks
from mams_tools.runs.planning import Request, make_plan


def check_baseline(
    name: str,
    weights: Path,
    manifest: Path,
    tolerance: float,
    *,
    nproc: int = 1,
    checkout: Path | None = None,
    settings: Mapping[str, Any] | None = None,
    predictions_file: Path | None = None,
) -> dict[str, Any]:
    """`tolerance` is in percent of the README's CIDEr, either way."""
    if (released := catalog().released.get(name)) is None:
        raise UserError(
            f"{name!r} is no checkpoint with a score in a README; choose from {', '.join(catalog().released)}"
        )
    if not weights.is_file():
        raise UserError(f"--weights {weights} is not a file; give upstream's captioning checkpoint")
    if predictions_file is not None and predictions_file.exists():
        raise UserError(f"{predictions_file} already exists and is never overwritten; choose another --predictions")
    check_rank_count(nproc)
    backbone, dataset = load_backbone(released.backbone), catalog().datasets[released.dataset]
    weights, patched, everything = weights.resolve(), checkout_for(released.backbone, checkout), read_manifest(manifest)
    clips = data.split_of(everything, dataset.split, f"; upstream's score is on {dataset.label}'s")
    for clip in (clip for clip in clips if not clip.captions):
        raise UserError(f"{manifest}: {clip.split} clip {clip.id} has no captions; add some, or remove it")

    with tempfile.TemporaryDirectory() as temporary:
        chosen = {"dataset": released.dataset, **(settings or {})}
        request = Request(Path(temporary, "run"), manifest, released.backbone, "baseline", "paper", 0, str(weights))
        plan = make_plan(replace(request, settings=chosen))
        plan = replace(plan, settings=backbone.fit_to_upstream_weights(plan.settings, weights))
        run = create_run(request, plan, [clip for clip in everything if clip.split == "train"] or clips, "")
        clips = without(backbone.unreadable(backbone.settings(run), clips, plan.settings.skip_bad), clips)
        predictions = run_on_ranks(nproc, _predict_rank, run, weights, clips, patched)
    if predictions_file is not None:
        write_json_lines(predictions_file, predictions)

    references = upstream_references(released.backbone, released.dataset, clips)
    scores = score({row["id"]: row["caption"] for row in predictions}, references, METRICS, backbone.tokenizer)
    cider, notes = scores.values["cider"], list(scores.notes)
    assert cider is not None
    if not dataset.is_published(dataset.split, len(clips), backbone.reads):
        notes.append(
            f"{dataset.label}'s {dataset.split} split has {dataset.clips:,} clips, but {len(clips):,} were scored."
        )
    return {
        **scores.values,
        "checkpoint": name,
        "upstream_cider": released.cider,
        "tolerance": released.cider * tolerance / 100,
        "within_tolerance": abs(cider - released.cider) <= released.cider * tolerance / 100,
        "split": dataset.split,
        "videos": len(clips),
        "frames": plan.settings.frames,
        "notes": notes,
    }


def _predict_rank(run: Run, weights: Path, clips: list[Clip], checkout: Path | None) -> list[Prediction]:
    backbone = load_backbone(run.backbone)
    with backbone.open(run, checkout) as captioner:
        backbone.load_upstream_weights(captioner, backbone.settings(run), weights)
        captioner.times = functools.partial(backbone.times, backbone.settings(run))
        return predict(captioner, clips)
