"""All that a patched mPLUG-2 calls. Checkouts patched by any release use these names, so they never change."""

import argparse
from typing import Any

from mams_patches.mplug2 import compat, script_hooks
from mams_patches.mplug2.script_hooks import RunHooks, ScriptHooks
from mams_patches.training.trainer import trainer_in_charge
from mams_patches.upstream.script import HOOKS_NAME, current_hooks, run_main


def install_hooks() -> None:
    hooks = current_hooks()
    run_main(compat.provide_packages, hooks)
    compat.restore_old_interface(hooks)
    compat.run_anywhere(hooks)
    compat.checkpoint_vision_with_torch(hooks)


def wrap_script(script: dict[str, Any]) -> None:
    kind = ScriptHooks if trainer_in_charge.get() is None else RunHooks
    current_hooks().set(script, HOOKS_NAME, kind(current_hooks(), script))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    script_hooks.add_flags(parser)
    for wrapper in (script_hooks.parse_args, run_main):
        current_hooks().wrap(parser, "parse_args", wrapper)


def attach(script: dict[str, Any], model: Any) -> None:
    script[HOOKS_NAME].attach(model)


def engage(script: dict[str, Any], optimizer: Any) -> None:
    script[HOOKS_NAME].engage(optimizer)
