"""What a command prints: its result on stdout, and everything else on stderr."""

import json
import logging
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated, Any

import typer
from tqdm import tqdm

from mams_patches.errors import printable
from mams_patches.hooks import Hooks

QUIET_VARIABLE = "MAMS_QUIET"
"""Tells the ranks that a command starts of its `--quiet`."""
_PACKAGES = ("mams", "mams_core", "mams_patches", "mams_tools")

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
    for package in _PACKAGES:
        logging.getLogger(package).setLevel(level)
    if os.environ.get(QUIET_VARIABLE):
        _silence(Hooks())  # For as long as this process lives.


@contextmanager
def silenced() -> Iterator[None]:
    """No progress bars and no notes, here or in the ranks that start meanwhile."""
    with Hooks() as hooks:
        hooks.set(os.environ, QUIET_VARIABLE, "1")
        _silence(hooks)
        yield


def _silence(hooks: Hooks) -> None:
    for logger in map(logging.getLogger, _PACKAGES):
        hooks.callback(logger.setLevel, logger.level)
        logger.setLevel(max(logger.level, logging.WARNING))
    # The hub's and upstream's bars are tqdm's too. Its TQDM_DISABLE yields to a bar's own `disable=None`.
    start = tqdm.__init__
    hooks.replace(tqdm, "__init__", lambda *args, **kwargs: start(*args, **kwargs | {"disable": True}))
