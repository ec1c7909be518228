"""Changing several files of a checkout together.

No file system renames several files at once. So the record first learns both the old and the new content, then every
new file is written beside its target, and only then are they renamed. An error puts the old files back, and a signal
waits. After SIGKILL each file is whole and known to the record, so the next apply or revert finishes the job.
"""

import os
import signal
import stat
import threading
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path, PurePosixPath

from mams_patches.errors import UserError
from mams_patches.series.patchfile import Patch
from mams_patches.series.record import RECORD, Entry, Record

STAGED_SUFFIX = ".mams-staged"


def commit(
    checkout: Path, old: Record, series: Collection[Patch], contents: Mapping[str, bytes | None], dry_run: bool
) -> list[str]:
    """Give files their `contents` and record `series`, under the caller's lock. Returns the changed paths."""
    files = tuple(map(Entry.of, series))
    before = {path: content for path in contents if (content := _read(checkout / path)) != contents[path]}
    leftovers = any(_staged(checkout / path).exists() for path in (RECORD, *(entry.path for entry in old.files)))
    if not before and files == old.files and not leftovers:
        return []
    for path in (RECORD, *before):
        _require_writable(checkout / path)
    if dry_run:
        return list(before)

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

    executables = {patch.path for patch in series if patch.executable}
    executables |= {path for path in before if os.access(checkout / path, os.X_OK)}  # in case they are put back
    with _signals_deferred():
        published = []
        try:
            _write(checkout / RECORD, both.encode())
            for path in before:
                _stage(checkout / path, contents[path], path in executables)
            for path in before:
                _publish(checkout / path, contents[path])
                published.append(path)
        except BaseException:
            for path in published:
                _write(checkout / path, before[path], path in executables)
            settle(old)
            raise
        settle(new)
    return list(before)


def _require_writable(file: Path) -> None:
    folder = next(parent for parent in file.parents if parent.exists())
    # The mode is checked too, because os.access lets root write anywhere.
    if not os.access(folder, os.W_OK) or not folder.stat().st_mode & 0o222:
        raise UserError(f"{folder} is read-only; make it writable, or give a writable copy with --checkout.")


def _read(file: Path) -> bytes | None:
    return file.read_bytes() if file.exists() else None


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
        if content != _read(file):
            _stage(file, content, executable)
            _publish(file, content)
    finally:
        _staged(file).unlink(missing_ok=True)


@contextmanager
def _signals_deferred() -> Iterator[None]:
    """Ctrl-C, `kill` and a closed terminal take effect when the block is over."""
    with ExitStack() as afterwards, ExitStack() as handlers:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                previous = signal.signal(number, lambda caught, _: afterwards.callback(signal.raise_signal, caught))
                handlers.callback(signal.signal, number, previous or signal.SIG_DFL)
        yield
