"""`mams evaluate` and `mams caption`."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mams_patches.backbone import load_backbone
from mams_patches.data.manifest import Clip, read_manifest
from mams_patches.data.video import find_videos
from mams_patches.errors import UserError
from mams_patches.files import read_record, write_json, write_json_lines
from mams_patches.models.captioner import mams_of
from mams_patches.models.captioning import Prediction, predict
from mams_patches.models.weights import load_exactly
from mams_patches.runs.checkpoints import Checkpoint, chosen_checkpoint
from mams_patches.runs.folder import Run
from mams_patches.scoring import METRICS, score
from mams_tools.runs import data
from mams_tools.runs.launch import check_rank_count, run_on_ranks
from mams_tools.runs.training import checkout_for, is_finished

log = logging.getLogger(__name__)
_FORMAT = 1
Routing = Mapping[str, Any]
"""Changes to the routing at inference: `module` or `inference_share`."""


@dataclass(frozen=True)
class Inference:
    """How to run a trained model. None of it changes a caption."""

    checkout: Path | None = None
    nproc: int = 1
    decoder: str = "fast"


def predict_clips(
    run: Run,
    clips: Sequence[Clip],
    routings: Sequence[Routing],
    inference: Inference,
    checkpoint: Checkpoint | None = None,
) -> list[list[Prediction]]:
    """The predictions of `checkpoint`, by default the run's chosen one, under each of `routings`."""
    for routing in filter(None, routings):
        if run.mams is None:
            raise UserError(f"{run.folder} is a baseline and has one module; leave out --module and --small-share")
        run.mams.updated(**_replacing(routing))
    check_rank_count(inference.nproc)
    checkpoint = checkpoint or chosen_checkpoint(run)
    if not is_finished(run):
        log.warning("warning: %s has not finished training; using step %d", run.folder, checkpoint.step)
    inference = replace(inference, checkout=checkout_for(run.backbone, inference.checkout))
    return run_on_ranks(inference.nproc, _predict_rank, run, checkpoint.weights, clips, routings, inference)


def _predict_rank(
    run: Run, weights: Path, clips: Sequence[Clip], routings: Sequence[Routing], inference: Inference
) -> list[list[Prediction]]:
    with load_backbone(run.backbone).open(run, inference.checkout) as captioner:
        load_exactly(captioner.model, weights)
        captioner.fast = inference.decoder == "fast"
        results = []
        for routing in routings:
            if (mams := mams_of(captioner.model)) is not None and run.mams is not None:
                mams.config = run.mams.updated(**_replacing(routing))
            results.append(predict(captioner, clips))
        return results


def _replacing(routing: Routing) -> Routing:
    return {"module": "auto", "inference_share": None, **routing} if routing else {}


def split_clips(run: Run, split: str, manifest: Path | None, skip_bad: bool) -> tuple[list[Clip], int]:
    """The readable clips of a split, and how many were left out."""
    backbone = load_backbone(run.backbone)
    clips = data.split_of(read_manifest(manifest or run.manifest()), split, "; choose one with --split")
    usable = data.readable(backbone, backbone.settings(run), clips, skip_bad)
    return usable, len(clips) - len(usable)


def file_clips(run: Run, paths: Sequence[Path], skip_bad: bool) -> list[Clip]:
    """A clip for each video in `paths`, which are files or folders, and for each .npy file of features."""
    clips = []
    for path in paths:
        if path.suffix == ".npy":
            clips.append(Clip(str(path), None, (), features=path.absolute()))
        else:
            clips += [Clip(str(video), None, (), video=video.absolute()) for video in find_videos([path])]
    backbone = load_backbone(run.backbone)
    return data.readable(backbone, backbone.settings(run), list({clip.id: clip for clip in clips}.values()), skip_bad)


def small_share(predictions: Sequence[Prediction]) -> float:
    return sum(row["module"] != "large" for row in predictions) / len(predictions)


def cider_of_each(predictions: Sequence[Prediction], clips: Sequence[Clip]) -> list[float]:
    """Without Java. A video's CIDEr depends on all the references, but on no other prediction."""
    captions = {row["id"]: row["caption"] for row in predictions}
    by_id = score(captions, {clip.id: clip.captions for clip in clips}, ["cider"], "python").cider_by_id
    assert by_id is not None
    return [by_id[clip.id] for clip in clips]


def evaluate(
    run: Run,
    split: str = "test",
    *,
    manifest: Path | None = None,
    routing: Routing | None = None,
    metrics: Sequence[str] = METRICS,
    tokenizer: Any = "ptb",
    inference: Inference | None = None,
    skip_bad: bool = False,
) -> dict[str, Any]:
    """Caption and score a split, and keep both in the run folder."""
    if unknown := [metric for metric in metrics if metric not in METRICS]:
        raise UserError(f"unknown metric {unknown[0]!r}; choose from {', '.join(METRICS)}")
    routing = routing or {}
    clips, skipped = split_clips(run, split, manifest, skip_bad)
    checkpoint = chosen_checkpoint(run)
    (predictions,) = predict_clips(run, clips, [routing], inference or Inference(), checkpoint)
    # Other data or another routing gets its own files, so that it cannot replace the run's own result.
    other_data = [] if manifest is None or _is_own_manifest(run, manifest) else [data.digest(clips)[:8]]
    name = "-".join([split, *other_data, *(f"{key}={value}" for key, value in routing.items())])
    predictions_file = run.folder / "predictions" / f"{name}.jsonl"
    write_json_lines(predictions_file, predictions)

    captions = {row["id"]: row["caption"] for row in predictions}
    scores = score(captions, {clip.id: clip.captions for clip in clips}, metrics, tokenizer)
    for note in scores.notes:
        log.warning(note)
    result = {
        "format": _FORMAT,
        **{metric: scores.values.get(metric) for metric in METRICS},
        "small_share": small_share(predictions),
        "split": split,
        "videos": len(clips),
        "skipped": skipped,
        "step": checkpoint.step,
        "tokenizer": scores.tokenizer,
        "notes": list(scores.notes),
    }
    metrics_file = run.folder / "metrics" / f"{name}.json"
    write_json(metrics_file, _with_earlier_metrics(result, metrics_file))
    return result | {"predictions": str(predictions_file)}


def _is_own_manifest(run: Run, manifest: Path) -> bool:
    return manifest.resolve() in {(run.folder / place).resolve() for place in run.manifests}


def _with_earlier_metrics(result: dict[str, Any], path: Path) -> dict[str, Any]:
    """Asking again for fewer metrics of the same predictions must not lose the others."""
    earlier = read_record(path, _FORMAT) if path.is_file() else {}
    if any(earlier.get(key) != result[key] for key in ("step", "videos", "tokenizer")):
        return result
    return result | {metric: earlier.get(metric) for metric in METRICS if result[metric] is None}
