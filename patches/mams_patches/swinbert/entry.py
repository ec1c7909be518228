"""All that a patched SwinBERT calls. Checkouts patched by any release use these names, so they never change."""

import argparse
from typing import Any

from mams_patches.swinbert import compat, options
from mams_patches.swinbert.script_hooks import ScriptHooks, TrainingHooks
from mams_patches.upstream.script import HOOKS_NAME, current_hooks

_STAND_INS_NAME = "_mams_stand_ins"


def install_hooks(script: dict[str, Any]) -> None:
    script[_STAND_INS_NAME] = current_hooks().enter_context(compat.stand_ins(current_hooks()))


def wrap_script(script: dict[str, Any]) -> None:
    hooks = current_hooks()
    compat.mend_modules(hooks)
    script.pop(_STAND_INS_NAME).close()
    kind = TrainingHooks if "train" in script else ScriptHooks
    hooks.set(script, HOOKS_NAME, kind(hooks, script))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_flags(parser)


def attach(script: dict[str, Any], model: Any) -> None:
    script[HOOKS_NAME].attach(model)
