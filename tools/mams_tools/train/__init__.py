"""`mams train`."""

import contextlib
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from mams_patches.errors import printable
from mams_patches.training.settings import format_value
from mams_tools import options
from mams_tools.output import JsonFlag, emit


def train(
    out: Annotated[Path, typer.Option(help="The run folder to make.")],
    data: Annotated[Path | None, typer.Option(help="The manifest.")] = None,
    backbone: Annotated[str | None, typer.Option(help="git (default), smolvlm, swinbert, univl or mplug2.")] = None,
    method: options.MethodOption = None,
    size: options.SizeOption = None,
    weights: Annotated[str | None, typer.Option(help="Pretrained weights, or a run, to start from.")] = None,
    steps: Annotated[int | None, typer.Option(help="Train for this many updates, not the recipe's epochs.")] = None,
    seed: Annotated[int | None, typer.Option(min=0, max=2**31 - 1, help="Default: 0.")] = None,
    nproc: Annotated[int | None, typer.Option(help="Ranks; one for each GPU.")] = None,
    engine: options.EngineOption = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on with the run in --out, if there is one.")] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check and print the plan. Write and download nothing.")
    ] = False,
    skip_bad: options.SkipBadFlag = False,
    checkout: options.CheckoutOption = None,
    assignments: options.SetOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Train a captioner, with or without MAMS."""
    given = {"steps": steps, "nproc": nproc, "engine": engine, "skip_bad": skip_bad or None}
    settings = options.parse_assignments(assignments) | {
        key: value for key, value in given.items() if value is not None
    }
    with contextlib.redirect_stdout(sys.stderr):
        from mams_tools.train import training
        from mams_tools.train.planning import Request

        request = Request(out, data, backbone, method, size, seed, weights, checkout, resume, settings, advises=True)
        result = training.preview(request) if dry_run else training.train(request)
    text = _plan_text(result) if dry_run else f"Trained {result['steps']} steps. Checkpoint: {result['checkpoint']}"
    emit(result, text, as_json)


def _plan_text(plan: dict[str, Any]) -> str:
    done = f"; {plan['steps_done']} are done" if plan["steps_done"] else ""
    batch = f"{plan['sample_unit']} in an update: {plan['settings']['batch_size']}"
    rows = {
        "run": plan["run"],
        "model": "{method} on {backbone}, {size} size, seed {seed}".format_map(plan),
        "weights": plan["weights_from"],
        "checkout": plan["checkout"],
        "data": "{manifest}: {train_clips} clips to train on, {val_clips} to choose the checkpoint".format_map(plan),
        "updates": f"{plan['steps']}, at {plan['steps_per_epoch']} an epoch{done}",
        "batch": f"{batch}; ranks: {plan['settings']['nproc']}; micro-batches on each: {plan['accumulation']}",
        "unchecked": plan["unchecked"] and f"all that depends on {plan['unchecked']}, which is not downloaded yet",
    }
    lines = [f"{name:<11}{printable(str(value))}" for name, value in rows.items() if value]
    settings = [f"  {name}={format_value(value)}" for name, value in (plan["settings"] | (plan["mams"] or {})).items()]
    return "\n".join([*lines, "settings", *map(printable, settings), "Nothing was written or downloaded."])
