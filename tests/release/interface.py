"""The public interface as plain data. It runs under any release, so it imports nothing internal."""

import argparse
import contextlib
import functools
import importlib
import inspect
import io
import json
import re
import shlex
import shutil
from unittest import mock

import torch
from torch import nn
from typer.main import get_command
from typer.testing import CliRunner

from mams_tools.cli import app

UPSTREAMS = ("swinbert", "univl", "mplug2")
ENTRIES = tuple(f"mams_patches.{name}.entry" for name in UPSTREAMS)
_SHARED = ("mams_patches.errors", "mams_patches.scoring", "mams_patches.data.video")
MODULES = ("mams_core", "mams_patches.git", *_SHARED, *ENTRIES)


def mams(line):
    """Run a command in this process, and return its JSON."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        status = app([*shlex.split(line), "--json"], prog_name="mams", standalone_mode=False)
    assert not status, printed.getvalue()
    return json.loads(printed.getvalue())


def without_java():
    """METEOR takes ten seconds to start, and its key is printed all the same."""
    which = shutil.which
    return mock.patch("shutil.which", lambda name, **options: None if name == "java" else which(name, **options))


def short_demo():
    from mams_tools.demo import comparison

    return mock.patch.multiple(comparison, COUNTS={"train": 32, "test": 4})


def write_clip_archive(path):
    """The least that `mams convert-clip` takes."""
    clip = nn.Module()
    clip.visual = nn.Module()
    clip.visual.register_buffer("positional_embedding", torch.zeros(1, 1))
    torch.jit.script(clip).save(path)


def keys(value, path=""):
    """Every key in `value`, as a path such as `.captions[].id`."""
    if isinstance(value, list):
        return {key for each in value for key in keys(each, f"{path}[]")}
    if isinstance(value, dict):
        return {key for name, each in value.items() for key in (f"{path}.{name}", *keys(each, f"{path}.{name}"))}
    return set()


@functools.cache
def options():
    """Each command's options. Positionals have no name that a user types."""
    return {
        name: {
            spelling: _option(not option.is_flag, option.required, _choices(name).get(spelling))
            for option in command.params
            if option.param_type_name == "option"
            for spelling in (*option.opts, *option.secondary_opts)
        }
        for name, command in get_command(app).commands.items()
    }


@functools.cache
def _choices(command):
    """From the help, because typer's versions keep them in different places."""
    listed = re.findall(r"^  (--\S+) [<\[](\S+\|\S+)[>\]]", CliRunner().invoke(app, [command, "--help"]).output, re.M)
    return {spelling: choices.split("|") for spelling, choices in listed}


def script_flags(backbone):
    parser = argparse.ArgumentParser(add_help=False)
    importlib.import_module(f"mams_patches.{backbone}.entry").add_arguments(parser)
    return {
        spelling: _option(action.nargs != 0, action.required, action.choices)
        for action in parser._actions
        for spelling in action.option_strings
    }


def _option(takes_value, required, choices):
    return {"takes_value": takes_value, "required": required, "choices": choices and list(choices)}


def public_names(module):
    found = importlib.import_module(module)
    if module in ENTRIES:
        return [name for name, value in vars(found).items() if inspect.isfunction(value) and value.__module__ == module]
    return ["UserError"] if module.endswith(".errors") else found.__all__


def signatures(module, names):
    """Of each name, and of the public members that our classes define. None for what is not called."""
    described = {}
    for name in names:
        value = getattr(importlib.import_module(module), name)
        described[name] = _parameters(value)
        for owner in getattr(value, "__mro__", ())[::-1]:
            if owner.__module__.startswith("mams_"):
                for member in (*inspect.get_annotations(owner), *vars(owner)):
                    if not member.startswith("_"):
                        described[f"{name}.{member}"] = _parameters(getattr(value, member, None))
    return described


def _parameters(value):
    try:
        parameters = inspect.signature(value).parameters.values()
    except (TypeError, ValueError):
        return None
    stars = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}
    return {
        "positional": [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD],
        "accepted": [stars.get(each.kind, each.name) for each in parameters],
        "required": [each.name for each in parameters if each.default is each.empty and each.kind not in stars],
    }
