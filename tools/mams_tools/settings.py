"""`mams settings`."""

import contextlib
import shutil
import sys
import textwrap
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from mams_patches.errors import printable
from mams_patches.training.settings import EngineSettings, TrainSettings, format_value, meanings
from mams_tools import options
from mams_tools.output import JsonFlag, emit

_COLUMN = 32


def settings(
    backbone: Annotated[str, typer.Argument(metavar="BACKBONE", help="git, smolvlm, swinbert, univl or mplug2.")],
    size: options.SizeOption = None,
    method: options.MethodOption = None,
    assignments: options.SetOption = None,
    as_json: JsonFlag = False,
) -> None:
    """List what --set takes, with each default and meaning."""
    given = options.parse_assignments(assignments)
    with contextlib.redirect_stdout(sys.stderr):
        from mams_tools.train.planning import Request, make_plan

        plan = make_plan(Request(Path(), backbone=backbone, method=method, size=size, settings=given))
    meant = meanings(type(plan.settings))
    groups: dict[str, dict[str, Any]] = {"engine": {}, "training": {}, backbone: {}}
    for name, value in plan.settings.model_dump(mode="json").items():
        common = "engine" if name in EngineSettings.model_fields else "training"
        groups[common if name in TrainSettings.model_fields else backbone][name] = value
    if plan.mams is not None:
        groups["mams"], meant = asdict(plan.mams), meant | meanings(type(plan.mams))

    listed, lines = {}, [f"{plan.method} on {backbone}, {plan.size} size. Change a setting with --set KEY=VALUE."]
    for group, values in groups.items():
        lines += ["", f"{group}:"]
        for name, value in values.items():
            listed[name] = {"default": value, "meaning": meant.get(name), "group": group}
            lines += _entry(printable(f"  {name}={format_value(value)}"), meant.get(name, ""))
    result = {"backbone": backbone, "size": plan.size, "method": plan.method, "settings": listed}
    emit(result, "\n".join(lines), as_json)


def _entry(setting: str, meaning: str) -> list[str]:
    """Piped, a setting keeps to one line, for grep."""
    if not sys.stdout.isatty():
        return [f"{setting:<{_COLUMN - 2}}  {meaning}"]
    width = max(shutil.get_terminal_size().columns - _COLUMN, 30)
    lines = [" " * _COLUMN + line for line in textwrap.wrap(meaning, width)]
    if lines and len(setting) <= _COLUMN - 2:
        return [setting + lines[0][len(setting) :], *lines[1:]]
    return [setting, *lines]
