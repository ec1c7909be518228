"""The errors that get one line instead of a traceback."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager

# Controls, line breaks, overrides of the writing direction, and the bytes of a file name that are not text.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


class UserError(Exception):
    """Its message is one line that names the cause and the cure. The command line prints it and exits with 2."""


class TrainingError(Exception):
    """Training cannot go on, though the command was sound. The command line prints it and exits with 1."""


def printable(text: str) -> str:
    """One line that cannot steer a terminal: such characters are spelled out, as in `\\n` or `\\x1b`."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def exit_status(error: Exception) -> int | None:
    """None for an error that is a bug, and so deserves its traceback."""
    # Not imported here, because that would import torch; and unless it is loaded, it has raised nothing.
    core = sys.modules.get("mams_core")
    if isinstance(error, UserError) or (core is not None and isinstance(error, core.ConfigError)):
        return 2
    return 1 if isinstance(error, TrainingError | OSError) else None


@contextmanager
def exit_on_error() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if (status := exit_status(error)) is None:
            raise
        print("mams: " + printable(" ".join(str(error).splitlines())), file=sys.stderr)
        sys.exit(status)
