"""The `--mams-*` flags of a patched upstream script."""

import argparse
import json
from collections.abc import Mapping
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from mams_core import METHODS, MamsConfig
from mams_patches import ranks
from mams_patches.errors import UserError
from mams_patches.training.settings import EngineSettings, dense_recipe, parse_value
from mams_patches.training.trainer import Trainer, trainer_in_charge

METHOD_FIELDS = tuple(each.name for each in fields(MamsConfig))


def add_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("MAMS", "`mams settings BACKBONE` says what each means.")
    group.add_argument("--mams-method", choices=["baseline", *METHODS], default="baseline")
    group.add_argument(
        "--mams-from-baseline", action="store_true", help="evaluate weights that were not trained with it"
    )
    group.add_argument(
        "--mams-decoder", choices=["fast", "upstream"], default="fast", help="both give the same captions"
    )
    for name in (*METHOD_FIELDS, *EngineSettings.model_fields):
        group.add_argument(_flag(name), type=parse_value, default=argparse.SUPPRESS, metavar="VALUE")


def mend_local_rank(parser: argparse.ArgumentParser) -> None:
    """Today's launchers spell the flag with a dash, or set only the environment variable."""
    parser.add_argument("--local-rank", dest="local_rank", type=int, help=argparse.SUPPRESS)
    parser.set_defaults(local_rank=ranks.local_rank())


def config_from(args: argparse.Namespace) -> MamsConfig | None:
    """None when MAMS is off."""
    given = _given(args, METHOD_FIELDS)
    if args.mams_method != "baseline":
        return MamsConfig.for_method(args.mams_method, **dense_recipe(args.mams_method) | given)
    if given:
        raise UserError(f"{_flag(next(iter(given)))} does nothing while MAMS is off; add --mams-method mams")
    return None


def trainer_for(args: argparse.Namespace, logs: Path, accumulation: int, epochs: int, **defaults: Any) -> Trainer:
    """The trainer of `mams train` if that started the script, else one made from the flags.

    `defaults` are the engine settings that upstream's own flags ask for.
    """
    settings = EngineSettings.parse({**defaults, **_given(args, tuple(EngineSettings.model_fields))})
    return trainer_in_charge.get() or Trainer(settings, logs, accumulation, epochs)


def as_flags(options: Mapping[str, Any]) -> list[str]:
    return [f"--{name}={value}" for name, value in options.items()]


def flags_for(method: str, config: MamsConfig | None) -> list[str]:
    """The flags that `config_from` turns back into `config`."""
    flags = [f"--mams-method={method}"]
    if config is not None:
        preset = asdict(MamsConfig.for_method(method, **dense_recipe(method)))
        changed = {name: value for name, value in asdict(config).items() if value != preset[name]}
        flags += [f"{_flag(name)}={json.dumps(value).strip(chr(34))}" for name, value in changed.items()]
    return flags


def _flag(name: str) -> str:
    return "--mams-" + name.replace("_", "-")


def _given(args: argparse.Namespace, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: getattr(args, f"mams_{name}") for name in names if hasattr(args, f"mams_{name}")}
