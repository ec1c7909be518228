"""What a command prints: its result on stdout, and everything else on stderr."""

import json
import logging
import sys
from collections.abc import Mapping
from typing import Annotated, Any

import typer

from mams_patches.errors import printable

JsonFlag = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]


def emit(result: Mapping[str, Any], text: str, as_json: bool) -> None:
    print(to_json(result) if as_json else "\n".join(map(printable, text.split("\n"))))


def to_json(value: object) -> str:
    return json.dumps(value, default=str, allow_nan=False)


class _OneLine(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return printable(record.message)


def configure_logging(level: int = logging.INFO) -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_OneLine())
    logging.basicConfig(handlers=[handler])
    for package in ("mams", "mams_core", "mams_patches", "mams_tools"):
        logging.getLogger(package).setLevel(level)
