"""The errors that get one line instead of a traceback."""

import errno
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager

# Controls, line breaks, overrides of the writing direction, and the bytes of a file name that are not text.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
# torch raises a plain RuntimeError for a CPU, and for any error that crosses from a loader's worker.
_NO_MEMORY = re.compile("out of memory|can't allocate memory|Cannot allocate memory|std::bad_alloc|Caught MemoryError")
_WANTED = re.compile(r"allocate (\d[\d.]* (?:bytes|[KMGTPE]iB))")
_MEMORY_CURE = "To need less memory, "
_CURES = dict.fromkeys((errno.ENOSPC, errno.EDQUOT), "; make room there") | dict.fromkeys(
    (errno.EACCES, errno.EROFS), "; check its permissions"
)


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
    return 1 if isinstance(error, TrainingError | OSError) or lacks_memory(error) else None


def lacks_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or (
        isinstance(error, RuntimeError | OSError) and _NO_MEMORY.search(str(error)) is not None
    )


@contextmanager
def memory_cure(cure: str) -> Iterator[None]:
    """Say which settings help if the block runs out of memory. The error keeps its type, for callers that catch it."""
    try:
        yield
    except Exception as error:
        if lacks_memory(error):
            error.add_note(_MEMORY_CURE + cure)
        raise


def one_line(error: Exception) -> str:
    """What a user is told of an error that has an `exit_status`."""
    if lacks_memory(error):
        wanted = "".join(f" for another {size}" for size in _WANTED.findall(str(error))[:1])
        cures = [note for note in getattr(error, "__notes__", ()) if note.startswith(_MEMORY_CURE)]
        lack = f"there is not enough {'GPU ' * ('CUDA' in str(error))}memory{wanted}"
        return f"{lack}. {cures[0] if cures else 'Close other programs, or use a smaller model'}"
    if isinstance(error, OSError) and error.filename and error.errno:
        path = error.filename2 or error.filename  # Of a copy or a rename, the second is the one that is written.
        return f"{path}: {error.strerror}{_CURES.get(error.errno, '')}"
    return " ".join(str(error).splitlines())


@contextmanager
def exit_on_error() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if (status := exit_status(error)) is None:
            raise
        print("mams: " + printable(one_line(error)), file=sys.stderr)
        sys.exit(status)
