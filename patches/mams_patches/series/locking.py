"""One process at a time in a folder, and no pruning of the cache under a running job."""

import functools
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mams_patches.errors import UserError
from mams_patches.files import cache_dir

log = logging.getLogger(__name__)
CACHE_LOCK = ".mams-in-use"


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


def hold_cache() -> None:
    """Until this process ends. Call it before looking for an entry that cannot be made again half way through a job."""
    with suppress(OSError):  # A cache that cannot be written to may still be read.
        _hold(cache_dir().resolve() / CACHE_LOCK)


@functools.cache
def _hold(lock: Path) -> None:
    import fcntl

    lock.parent.mkdir(parents=True, exist_ok=True)
    fcntl.flock(os.open(lock, os.O_RDONLY | os.O_CREAT, 0o666), fcntl.LOCK_SH)


@contextmanager
def cache_if_idle() -> Iterator[bool]:
    """Whether no job holds the cache. If none does, one that starts waits for the end of the block."""
    import fcntl

    with (cache_dir() / CACHE_LOCK).open("ab") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_idle = True
        except BlockingIOError:
            is_idle = False
        yield is_idle
