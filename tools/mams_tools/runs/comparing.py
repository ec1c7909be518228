"""`mams compare`: runs on the same clips, each against the first."""

import json
import logging
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from mams_patches import scoring
from mams_patches.data.fields import some_of
from mams_patches.data.manifest import Clip, read_manifest
from mams_patches.errors import UserError
from mams_patches.models.captioning import Prediction
from mams_patches.models.options import Loading
from mams_patches.runs.checkpoints import chosen_checkpoint, is_finished
from mams_patches.runs.folder import Run, open_run
from mams_patches.scoring.corpus import Tokenizer
from mams_patches.scoring.scores import check_metrics
from mams_patches.sources import RunSource
from mams_tools.runs import data, evaluation

log = logging.getLogger(__name__)


def compare_runs(
    folders: Sequence[Path],
    split: str,
    *,
    manifest: Path | None,
    loading: Loading,
    metrics: Sequence[str],
    tokenizer: Tokenizer,
    seed: int,
    nproc: int,
    skip_bad: bool,
) -> dict[str, Any]:
    check_metrics(metrics)
    runs = [open_run(folder) for folder in folders]
    steps = [chosen_checkpoint(run).step for run in runs]
    clips = [
        evaluation.split_clips(RunSource(run, loading), split, manifest, skip_bad)[0]
        if skip_bad
        else data.split_of(read_manifest(manifest or run.manifest()), split, "; choose one with --split")
        for run in runs
    ]
    for folder, own in zip(folders, clips, strict=True):
        if differing := sorted({each[0] for each in _identities(own) ^ _identities(clips[0])}):
            raise UserError(
                f"{folder} and {folders[0]} differ in {len(differing)} {split} clips ({some_of(differing)}), "
                "so their scores cannot be paired; give one manifest for all as --data"
            )

    predictions, rows = [], []
    for folder, run, step, own in zip(folders, runs, steps, clips, strict=True):
        stored = _current_predictions(run, step, split, manifest, own)
        if stored is None:
            log.info("captioning the %s split with %s", split, folder)
            options: dict[str, Any] = {"metrics": metrics, "tokenizer": tokenizer, "nproc": nproc, "skip_bad": skip_bad}
            made = evaluation.evaluate(RunSource(run, loading), split, manifest=manifest, **options)
        elif not is_finished(run):
            log.warning("warning: %s has not finished training; using step %d", folder, step)
        predictions.append(found := stored or _read(Path(made["predictions"])))
        described = {"run": str(folder), "backbone": run.backbone, "method": run.method, "step": step}
        routing = {"small_share": evaluation.small_share(found), "mean_frames": evaluation.mean_frames(found)}
        rows.append(
            described | routing | dict.fromkeys(scoring.METRICS) | {"reused": bool(stored), "differences": None}
        )

    first, references = _captions(predictions[0]), _references(clips[0])
    notes: dict[str, None] = {}
    warnings: dict[str, None] = {}
    for row, found in zip(rows[1:], predictions[1:], strict=True):
        scores, of_first, differences = scoring.compare(_captions(found), first, references, metrics, tokenizer, seed)
        rows[0] |= of_first.values
        row |= scores.values | {"differences": {name: each and asdict(each) for name, each in differences.items()}}
        notes |= dict.fromkeys(scores.notes)
        warnings |= dict.fromkeys(scores.warnings)
    for warning in warnings:
        log.warning(warning)
    return {"split": split, "videos": len(references), "tokenizer": scores.tokenizer, "notes": [*notes], "runs": rows}


def _identities(clips: Sequence[Clip]) -> set[tuple[Any, ...]]:
    """Without the files, since one run may read videos and another their features."""
    return {(clip.id, tuple(sorted(clip.captions)), clip.start, clip.end) for clip in clips}


def _current_predictions(
    run: Run, step: int, split: str, manifest: Path | None, clips: Sequence[Clip]
) -> list[Prediction] | None:
    """What `mams evaluate` stored, if it is of this checkpoint and these clips, and no input has changed since."""
    manifest = manifest or run.manifest()
    name = evaluation.data_name(run, split, manifest, clips)
    file = run.folder / "predictions" / f"{name}.jsonl"
    inputs = [manifest, *(path for clip in clips for path in (clip.video, clip.features) if path and path.exists())]
    try:
        record, rows = json.loads((run.folder / "metrics" / f"{name}.json").read_bytes()), _read(file)
        is_current = (
            record["step"] == step
            and record["scored"] == evaluation.scored_digest(_captions(rows), _references(clips))
            and all({"module", "frames"} <= row.keys() for row in rows)
            and max(path.stat().st_mtime for path in inputs) <= file.stat().st_mtime
        )
    except (OSError, ValueError, KeyError, TypeError):  # absent, damaged, or too old to say what was scored
        return None
    return rows if is_current else None


def _read(file: Path) -> list[Prediction]:
    return [json.loads(line) for line in file.read_bytes().splitlines()]


def _captions(predictions: Sequence[Prediction]) -> dict[str, Any]:
    return {row["id"]: row["caption"] for row in predictions}


def _references(clips: Sequence[Clip]) -> dict[str, Sequence[str]]:
    return {clip.id: clip.captions for clip in clips}
