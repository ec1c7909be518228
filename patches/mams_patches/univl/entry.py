"""All that a patched UniVL calls. Checkouts patched by any release use these names, so they never change."""

import argparse
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from mams_patches import ranks
from mams_patches.injection import flags
from mams_patches.injection.script import current_hooks
from mams_patches.univl import compat
from mams_patches.univl.script_hooks import ScriptHooks

HOOKS_NAME = "_mams_hooks"


def install_hooks() -> None:
    compat.prepare_imports(current_hooks())


def wrap_script(script: dict[str, Any]) -> None:
    current_hooks().set(script, HOOKS_NAME, ScriptHooks(current_hooks(), script))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    # Today's launchers spell the flag with a dash, or set only the environment variable.
    parser.add_argument("--local-rank", dest="local_rank", type=int, help=argparse.SUPPRESS)
    parser.set_defaults(local_rank=ranks.local_rank())
    flags.add_flags(parser)


def attach(script: dict[str, Any], model: Any, state: Mapping[str, Tensor] | None, source: str | None) -> None:
    script[HOOKS_NAME].attach(model, state, source)
