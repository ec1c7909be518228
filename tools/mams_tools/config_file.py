"""`--config FILE.toml`: a command's options, each read as if it had been typed."""

import difflib
import json
import os
import tomllib
from pathlib import Path
from typing import Any

import typer

from mams_patches.data.text_files import TextFile
from mams_patches.errors import UserError
from mams_tools.options import parse_assignments

_RIVALS = (("out", "sidecar"), ("module", "budget", "small-share"))


def read_config(path: Path, ctx: typer.Context) -> dict[str, Any]:
    """The defaults that the file gives the command's parameters."""
    try:
        table = tomllib.loads(TextFile.read(path).text)
    except (ValueError, RecursionError) as error:
        raise UserError(f'{path} is not TOML: {error}. Write lines such as size = "tiny" and steps = 100') from None
    options, defaults = _options(ctx), {}
    for key, value in table.items():
        if (option := options.get(key.replace("_", "-"))) is None:
            raise UserError(f"{path}: `mams {ctx.info_name}` has no option {key!r}; {_hint(key, options, ctx)}")
        if option.name in defaults:
            raise UserError(f"{path} gives {key} twice, with - and with _; keep one")
        defaults[option.name] = _as_typed(value, option, f"{path}: {key}")
        try:
            option.process_value(ctx, defaults[option.name])
        except typer.BadParameter as error:
            raise UserError(f"{path}: {key} = {value!r} is refused: {error.message or 'it is empty'}") from None
    return defaults


def with_file_settings(values: dict[str, Any], ctx: typer.Context) -> dict[str, Any]:
    """A typed `--set` replaces only what it names, whether the file has that under [set] or as an option.

    A typed option also replaces those of the file that it cannot stand beside.
    """
    options, from_file = _options(ctx), ctx.default_map or {}
    for group in ([options[key].name for key in keys if key in options] for keys in _RIVALS):
        if any(_was_typed(name, ctx) for name in group):
            values = values | {name: None for name in group if name in from_file and not _was_typed(name, ctx)}
    if not from_file or "set" not in options or not _was_typed(name := options["set"].name, ctx):
        return values
    replaced = (options.get(key.replace("_", "-")) for key in parse_assignments(values[name]))
    unset = {each.name: each.default for each in replaced if each and not (each.required or _was_typed(each.name, ctx))}
    return values | unset | {name: [*from_file.get(name, ()), *values[name]]}


def _was_typed(name: str, ctx: typer.Context) -> bool:
    source = ctx.get_parameter_source(name)
    return source is not None and source.name == "COMMANDLINE"


def _options(ctx: typer.Context) -> dict[str, Any]:
    return {
        spelling.removeprefix("--"): option
        for option in ctx.command.params
        for spelling in option.opts
        if spelling.startswith("--") and spelling != "--config"
    }


def _hint(key: str, options: dict[str, Any], ctx: typer.Context) -> str:
    if key == ctx.info_name:
        return f"write the options at the top of the file, without [{key}]"
    if close := difflib.get_close_matches(key.lower(), options, 1, cutoff=0.75):
        return f"did you mean {close[0]}?"
    return f"`mams {ctx.info_name} -h` lists them" + (", and a setting goes under [set]" if "set" in options else "")


def _as_typed(value: Any, option: Any, where: str) -> bool | str | list[str]:
    if option.is_flag:
        if not isinstance(value, bool):
            raise UserError(f"{where} is true or false, without quotes, not {value!r}")
        return value
    if not option.multiple:
        if isinstance(value, list | dict | bool):
            raise UserError(f"{where} takes one number or one text in quotes, as on the command line, not {value!r}")
        return _text(value, where)
    if isinstance(value, dict):
        return [f"{key}={_text(each, f'{where}.{key}')}" for key, each in value.items()]
    return [_text(each, where) for each in (value if isinstance(value, list) else [value])]


def _text(value: Any, where: str) -> str:
    if isinstance(value, dict):
        raise UserError(f"{where} is a table; give it a value")
    if isinstance(value, list | bool):
        return json.dumps(value, default=str)
    text = str(value)
    return os.path.expanduser(text) if text.startswith("~/") else text  # noqa: PTH111 - as a shell would
