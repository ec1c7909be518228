"""All that a patched UniVL calls. Checkouts patched by any release use these names, so they never change."""

import argparse
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from mams_patches.univl import compat
from mams_patches.univl.script_hooks import ScriptHooks
from mams_patches.upstream import flags
from mams_patches.upstream.script import HOOKS_NAME, current_hooks


def install_hooks() -> None:
    compat.prepare_imports(current_hooks())


def wrap_script(script: dict[str, Any]) -> None:
    current_hooks().set(script, HOOKS_NAME, ScriptHooks(current_hooks(), script))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.mend_local_rank(parser)
    flags.add_flags(parser)


def attach(script: dict[str, Any], model: Any, state: Mapping[str, Tensor] | None, source: str | None) -> None:
    script[HOOKS_NAME].attach(model, state, source)
