"""What a command prints: its result on stdout, and everything else on stderr."""

import json
import logging
import sys
from collections.abc import Mapping
from typing import Annotated, Any

import typer

JsonFlag = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]


def emit(result: Mapping[str, Any], text: str, as_json: bool) -> None:
    print(json.dumps(result, default=str, allow_nan=False) if as_json else text)


def configure_logging(level: int = logging.INFO) -> None:
    logging.basicConfig(format="%(message)s", stream=sys.stderr)
    for package in ("mams", "mams_core", "mams_patches", "mams_tools"):
        logging.getLogger(package).setLevel(level)
