"""`mams compare`."""

import contextlib
import logging
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from tabulate import tabulate

from mams_patches.errors import UserError, printable
from mams_patches.models.options import Loading
from mams_tools.commands import options
from mams_tools.commands.training.score import TITLES, metric_names
from mams_tools.output import JsonFlag, emit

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
        from mams_tools.runs.comparing import compare_runs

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
