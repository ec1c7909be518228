"""The errors that get one line instead of a traceback."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager


class UserError(Exception):
    """Its message is one line that names the cause and the cure. The command line prints it and exits with 2."""


class TrainingError(Exception):
    """Training cannot go on, though the command was sound. The command line prints it and exits with 1."""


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
        print("mams: " + " ".join(str(error).splitlines()), file=sys.stderr)
        sys.exit(status)
