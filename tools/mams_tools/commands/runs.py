"""`mams train`, `evaluate` and `caption`."""

import contextlib
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from mams_patches.errors import UserError
from mams_patches.runs.settings import parse_value
from mams_tools.output import JsonFlag, emit

RunArgument = Annotated[Path, typer.Argument(metavar="RUN", help="A folder made by `mams train`.")]
CheckoutOption = Annotated[Path | None, typer.Option(help="The upstream checkout; an unpatched one is copied.")]
ModuleOption = Annotated[str | None, typer.Option(help="Send every video to this module: small or large.")]
ShareOption = Annotated[float | None, typer.Option(min=0, max=1, help="Send about this share to the small module.")]
DecoderOption = Annotated[Literal["fast", "upstream"], typer.Option(help="Both give the same captions.")]
SkipBadFlag = Annotated[bool, typer.Option("--skip-bad", help="Leave out and count unreadable videos.")]
SetOption = Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Any configuration field.")]
SplitOption = Annotated[Literal["train", "val", "test"], typer.Option()]
DataOption = Annotated[Path | None, typer.Option(help="A manifest, if not the one that the run trained on.")]


def parse_assignments(assignments: Sequence[str] | None) -> dict[str, Any]:
    settings = {}
    for assignment in assignments or ():
        key, equals, value = assignment.partition("=")
        if not equals or not key.strip():
            raise UserError(f"--set takes KEY=VALUE, not {assignment!r}")
        settings[key.strip().replace("-", "_")] = parse_value(value.strip())
    return settings


def routing_from(module: str | None, share: float | None) -> dict[str, Any]:
    if module is not None and share is not None:
        raise UserError("--module and --small-share both decide the routing; give only one")
    return {key: value for key, value in {"module": module, "inference_share": share}.items() if value is not None}


def train(
    out: Annotated[Path, typer.Option(help="The run folder to make.")],
    data: Annotated[Path | None, typer.Option(help="The manifest.")] = None,
    backbone: Annotated[str | None, typer.Option(help="git (default), swinbert, univl or mplug2.")] = None,
    method: Annotated[str | None, typer.Option(help="baseline, mams (default), mams-adaptive or mams-learned.")] = None,
    size: Annotated[Literal["tiny", "paper"] | None, typer.Option(help="Default: tiny without a GPU.")] = None,
    weights: Annotated[str | None, typer.Option(help="Pretrained weights, or a run, to start from.")] = None,
    steps: Annotated[int | None, typer.Option(help="Train for this many updates, not the recipe's epochs.")] = None,
    seed: Annotated[int | None, typer.Option(min=0, max=2**31 - 1, help="Default: 0.")] = None,
    nproc: Annotated[int | None, typer.Option(help="Ranks; one for each GPU.")] = None,
    engine: Annotated[Literal["torch", "deepspeed", "fairscale", "apex"] | None, typer.Option()] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on with the run in --out, if there is one.")] = False,
    skip_bad: SkipBadFlag = False,
    checkout: CheckoutOption = None,
    assignments: SetOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Train a captioner, with or without MAMS."""
    options = {"steps": steps, "nproc": nproc, "engine": engine, "skip_bad": skip_bad or None}
    settings = parse_assignments(assignments) | {key: value for key, value in options.items() if value is not None}
    with contextlib.redirect_stdout(sys.stderr):
        from mams_tools.runs import training
        from mams_tools.runs.planning import Request

        result = training.train(Request(out, data, backbone, method, size, seed, weights, checkout, resume, settings))
    emit(result, f"Trained {result['steps']} steps. Checkpoint: {result['checkpoint']}", as_json)


def evaluate(
    run: RunArgument,
    split: SplitOption = "test",
    data: DataOption = None,
    metrics: Annotated[str, typer.Option(help="Separated by commas.")] = "bleu4,meteor,rouge_l,cider",
    tokenizer: Annotated[Literal["ptb", "python", "none"], typer.Option(help="Applied before scoring.")] = "ptb",
    module: ModuleOption = None,
    small_share: ShareOption = None,
    nproc: Annotated[int, typer.Option(min=1, help="Ranks to share the videos between.")] = 1,
    decoder: DecoderOption = "fast",
    skip_bad: SkipBadFlag = False,
    checkout: CheckoutOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Caption and score a split of a run's data."""
    names = [name.strip() for name in metrics.split(",")]
    with contextlib.redirect_stdout(sys.stderr):
        from mams_patches.runs.folder import open_run
        from mams_tools.runs import evaluation

        result = evaluation.evaluate(
            open_run(run),
            split,
            manifest=data,
            routing=routing_from(module, small_share),
            metrics=names,
            tokenizer=tokenizer,
            inference=evaluation.Inference(checkout, nproc, decoder),
            skip_bad=skip_bad,
        )
    values = {name: "-" if result[name] is None else f"{result[name]:.2f}" for name in (*names, "small_share")}
    lines = [f"{result['videos']} {split} videos", *(f"{name:<12}{value:>7}" for name, value in values.items())]
    emit(result, "\n".join(lines), as_json)


def caption(
    run: RunArgument,
    videos: Annotated[list[Path], typer.Argument(metavar="VIDEO...", help="Videos, folders or .npy features.")],
    module: ModuleOption = None,
    small_share: ShareOption = None,
    decoder: DecoderOption = "fast",
    skip_bad: SkipBadFlag = False,
    checkout: CheckoutOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Caption videos, and say which module and frames were used."""
    with contextlib.redirect_stdout(sys.stderr):
        from mams_patches.runs.folder import open_run
        from mams_tools.runs import evaluation

        opened = open_run(run)
        clips = evaluation.file_clips(opened, videos, skip_bad)
        inference = evaluation.Inference(checkout, decoder=decoder)
        (rows,) = evaluation.predict_clips(opened, clips, [routing_from(module, small_share)], inference)
    lines = (f"{row['id']}: {row['caption']}  [{row['module']} module, frames {row['frames']}]" for row in rows)
    emit({"captions": rows}, "\n".join(lines), as_json)
