"""All that a patched mPLUG-2 calls. Checkouts patched by any release use these names, so they never change."""

import argparse
from typing import Any

from mams_patches.injection.script import HOOKS_NAME, current_hooks, run_main
from mams_patches.mplug2 import compat, transformers5
from mams_patches.mplug2.script import flags as script_flags
from mams_patches.mplug2.script.hooks import ScriptHooks
from mams_patches.mplug2.script.run_hooks import RunHooks
from mams_patches.training.trainer import trainer_in_charge


def install_hooks() -> None:
    hooks = current_hooks()
    run_main(compat.provide_packages, hooks)
    transformers5.restore_old_interface(hooks)
    compat.run_anywhere(hooks)
    compat.checkpoint_vision_with_torch(hooks)


def wrap_script(script: dict[str, Any]) -> None:
    kind = ScriptHooks if trainer_in_charge.get() is None else RunHooks
    current_hooks().set(script, HOOKS_NAME, kind(current_hooks(), script))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    script_flags.add_flags(parser)
    for wrapper in (script_flags.parse_args, run_main):
        current_hooks().wrap(parser, "parse_args", wrapper)


def attach(script: dict[str, Any], model: Any) -> None:
    script[HOOKS_NAME].attach(model)


def engage(script: dict[str, Any], optimizer: Any) -> None:
    script[HOOKS_NAME].engage(optimizer)
