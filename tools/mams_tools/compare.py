"""`mams compare`: runs on the same clips, each against the first."""

import contextlib
import logging
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer
from tabulate import tabulate

from mams_patches.data.fields import some_of
from mams_patches.data.manifest import Clip, read_manifest, split_of
from mams_patches.errors import UserError, printable
from mams_patches.models.options import Loading
from mams_tools import options
from mams_tools.output import JsonFlag, emit
from mams_tools.score import TITLES, metric_names

log = logging.getLogger(__name__)


def compare(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="The others are compared with the first.")],
    split: options.SplitOption = "test",
    data: options.DataOption = None,
    metrics: options.MetricsOption = "bleu4,meteor,rouge_l,cider",
    tokenizer: options.TokenizerOption = "ptb",
    seed: Annotated[int, typer.Option(min=0, help="Of the bootstrap.")] = 0,
    nproc: options.RanksOption = 1,
    device: options.DeviceOption = "auto",
    skip_bad: options.SkipBadFlag = False,
    checkout: options.CheckoutOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Score runs on the same clips, with paired intervals."""
    if len(runs) < 2:
        raise UserError("give two runs or more; `mams evaluate` scores one")
    names = metric_names(metrics)
    with contextlib.redirect_stdout(sys.stderr):
        result = compare_runs(
            runs,
            split,
            manifest=data,
            loading=Loading(device, checkout=checkout),
            metrics=names,
            tokenizer=tokenizer,
            seed=seed,
            nproc=nproc,
            skip_bad=skip_bad,
        )
    for note in result["notes"]:
        log.warning(note)
    emit(result, _table(result, names), as_json)


def _table(result: dict[str, Any], names: list[str]) -> str:
    rows = []
    for run in result["runs"]:
        scores = ("-" if run[name] is None else f"{run[name]:.2f}" for name in names)
        routing = (f"{run['small_share']:.0%}", f"{run['mean_frames']:.1f}")
        rows.append([printable(run["run"]), run["method"], *scores, *routing])
        if run["differences"]:
            found = (run["differences"][name] for name in names)
            changes = ("{value:+.2f} [{low:+.2f}, {high:+.2f}]".format_map(each) if each else "-" for each in found)
            rows.append(["", "minus the first", *changes, "", ""])
    header = ["run", "method", *(TITLES[name] for name in names), "small", "frames"]
    return (
        f"{tabulate(rows, header, 'plain', disable_numparse=True)}\n"
        f"{result['videos']} {result['split']} videos. Brackets hold the 95% interval of a paired bootstrap over them."
    )


def compare_runs(
    folders: Sequence[Path],
    split: str,
    *,
    manifest: Path | None,
    loading: Loading,
    metrics: Sequence[str],
    tokenizer: Any,
    seed: int,
    nproc: int,
    skip_bad: bool,
) -> dict[str, Any]:
    from mams_patches import scoring
    from mams_patches.scoring.scores import check_metrics
    from mams_patches.sources import RunSource
    from mams_patches.training.checkpoints import chosen_checkpoint, is_finished
    from mams_patches.training.run import open_run
    from mams_tools.evaluate import evaluation

    check_metrics(metrics)
    runs = [open_run(folder) for folder in folders]
    steps = [chosen_checkpoint(run).step for run in runs]
    clips = [
        evaluation.split_clips(RunSource(run, loading), split, manifest, skip_bad)[0]
        if skip_bad
        else split_of(read_manifest(manifest or run.manifest()), split, "; choose one with --split")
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
        stored = evaluation.current_predictions(run, step, split, manifest, own)
        if stored is None:
            log.info("captioning the %s split with %s", split, folder)
            options: dict[str, Any] = {"metrics": metrics, "tokenizer": tokenizer, "nproc": nproc, "skip_bad": skip_bad}
            made = evaluation.evaluate(RunSource(run, loading), split, manifest=manifest, **options)
        elif not is_finished(run):
            log.warning("warning: %s has not finished training; using step %d", folder, step)
        predictions.append(found := stored or evaluation.read_rows(Path(made["predictions"])))
        described = {"run": str(folder), "backbone": run.backbone, "method": run.method, "step": step}
        routing = {"small_share": evaluation.small_share(found), "mean_frames": evaluation.mean_frames(found)}
        rows.append(
            described | routing | dict.fromkeys(scoring.METRICS) | {"reused": bool(stored), "differences": None}
        )

    first, references = evaluation.captions_of(predictions[0]), evaluation.references_of(clips[0])
    notes: dict[str, None] = {}
    warnings: dict[str, None] = {}
    for row, found in zip(rows[1:], predictions[1:], strict=True):
        captions = evaluation.captions_of(found)
        scores, of_first, differences = scoring.compare(captions, first, references, metrics, tokenizer, seed)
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
