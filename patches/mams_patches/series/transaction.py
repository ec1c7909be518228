"""Changing several files of a checkout together.

No file system renames several files at once. So the record first learns both the old and the new content, then every
new file is written beside its target, and only then are they renamed. An error puts the old files back, and a signal
waits. After SIGKILL each file is whole and known to the record, so the next apply or revert finishes the job.
"""

import os
import signal
import stat
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from mams_patches.errors import UserError
from mams_patches.series.record import RECORD, Entry, Record

STAGED_SUFFIX = ".mams-staged"


@dataclass(frozen=True)
class Change:
    old: bytes | None
    new: bytes | None
    executable: bool = False


def require_writable(checkout: Path, paths: Iterable[str]) -> None:
    for path in (RECORD, *paths):
        folder = next(parent for parent in (checkout / path).parents if parent.exists())
        # The mode is checked too, because os.access lets root write anywhere.
        if not os.access(folder, os.W_OK) or not folder.stat().st_mode & 0o222:
            raise UserError(f"{folder} is read-only; make it writable, or give a writable copy with --checkout.")


def commit(checkout: Path, changes: Mapping[str, Change], old: Record, entries: Iterable[Entry]) -> None:
    """Make `changes`, and leave a record of `entries`. The caller holds the checkout's lock."""
    files = tuple(entries)
    needed = {str(parent) for entry in files for parent in PurePosixPath(entry.path).parents}
    missing = {folder for folder in needed if not (checkout / folder).exists()}
    folders = sorted({*old.created_folders, *missing})
    both = Record(backbone=old.backbone, files=tuple(dict.fromkeys(old.files + files)), created_folders=tuple(folders))
    new = Record(backbone=old.backbone, files=files, created_folders=tuple(sorted(needed.intersection(folders))))

    def settle(record: Record) -> None:
        for entry in both.files:
            _staged(checkout / entry.path).unlink(missing_ok=True)
        for folder in sorted(set(folders) - set(record.created_folders), reverse=True):
            with suppress(OSError):  # the user keeps something there
                (checkout / folder).rmdir()
        _write(checkout / RECORD, record.encode())

    with _signals_deferred():
        published = []
        try:
            _write(checkout / RECORD, both.encode())
            for path, change in changes.items():
                _stage(checkout / path, change.new, change.executable)
            for path, change in changes.items():
                _publish(checkout / path, change.new)
                published.append(path)
        except BaseException:
            for path in published:
                _write(checkout / path, changes[path].old, changes[path].executable)
            settle(old)
            raise
        settle(new)


def has_leftovers(checkout: Path, record: Record) -> bool:
    return any(_staged(checkout / path).exists() for path in (RECORD, *(entry.path for entry in record.files)))


def _staged(file: Path) -> Path:
    return file.with_name(f".{file.name}{STAGED_SUFFIX}")


def _stage(file: Path, content: bytes | None, executable: bool) -> None:
    staged = _staged(file)
    staged.unlink(missing_ok=True)
    if content is None:
        return
    file.parent.mkdir(parents=True, exist_ok=True)
    with os.fdopen(os.open(staged, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o777 if executable else 0o666), "wb") as out:
        out.write(content)
        out.flush()
        os.fsync(out.fileno())
    if file.exists():
        previous = file.stat()
        with suppress(OSError):  # only root may give a file away
            os.chown(staged, previous.st_uid, previous.st_gid)
        staged.chmod(stat.S_IMODE(previous.st_mode))


def _publish(file: Path, content: bytes | None) -> None:
    if content is None:
        file.unlink(missing_ok=True)
    else:
        _staged(file).replace(file)


def _write(file: Path, content: bytes | None, executable: bool = False) -> None:
    try:
        if content != (file.read_bytes() if file.exists() else None):
            _stage(file, content, executable)
            _publish(file, content)
    finally:
        _staged(file).unlink(missing_ok=True)


@contextmanager
def _signals_deferred() -> Iterator[None]:
    """Ctrl-C, `kill` and a closed terminal take effect when the block is over."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    received: list[int] = []
    handlers = {
        number: signal.signal(number, lambda caught, _: received.append(caught))
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    }
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler if handler is not None else signal.SIG_DFL)
        for pending in received:
            signal.raise_signal(pending)
