"""The flags that a patched mPLUG-2 has beyond those of every backbone."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any, get_args

from mams_patches.errors import UserError
from mams_patches.injection import flags
from mams_patches.mplug2.settings import Switches

_UPSTREAM_WORKERS = 16


def add_flags(parser: argparse.ArgumentParser) -> None:
    flags.add_flags(parser)
    parser.add_argument("--local_rank", "--local-rank", help=argparse.SUPPRESS)  # Launchers also set LOCAL_RANK.
    group = parser.add_argument_group("MAMS for mPLUG-2", "See docs/mplug2.md in the mams repository.")
    group.add_argument(
        "--mams-clip", type=Path, metavar="FILE", help="from `mams convert-clip`; unread with --checkpoint"
    )
    group.add_argument("--mams-workers", type=int, default=_UPSTREAM_WORKERS, metavar="N", help="for each loader")
    for name, field in Switches.model_fields.items():
        kind: dict[str, Any] = {"choices": get_args(field.annotation) or None, "default": field.default}
        if field.annotation is bool:
            kind = {"action": "store_true"}
        group.add_argument(f"--mams-{name.replace('_', '-')}", help=field.description, **kind)


def parse_args(original: Callable[[], argparse.Namespace]) -> argparse.Namespace:
    """The script opens its configuration before `main`, where a mistake would get a traceback."""
    args = original()
    if not Path(args.config).is_file():
        raise UserError(f"--config {args.config} is not a file; upstream's are in configs_video/")
    return args


def switches_from(args: argparse.Namespace) -> Switches:
    if args.mams_method == "baseline" and args.mams_probe_text != "prompt":
        raise UserError("--mams-probe-text does nothing while MAMS is off; add --mams-method mams")
    if args.mams_workers < 0:
        raise UserError(f"--mams-workers must be 0 or more, not {args.mams_workers}")
    return Switches(**{name: getattr(args, f"mams_{name}") for name in Switches.model_fields})
