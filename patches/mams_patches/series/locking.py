"""One process at a time in a folder."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mams_patches.errors import UserError

log = logging.getLogger(__name__)


@contextmanager
def working_in(folder: Path, *, create: bool = False) -> Iterator[None]:
    """Hold the folder's lock, and report what the file system refuses meanwhile as a UserError.

    The lock is on the folder itself: a lock file would be left in the checkout, and cannot be made in a read-only one.
    """
    import fcntl  # POSIX only, and commands that need no checkout import this module too

    try:
        if create:
            folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                log.info("Waiting for another mams process to finish in %s", folder)
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            os.close(descriptor)
    except OSError as error:
        raise UserError(
            f"Cannot use {error.filename or folder}: {error.strerror or error}; "
            "check its permissions and the free space, then run the command again."
        ) from error
