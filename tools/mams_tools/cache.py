"""What mams keeps in its cache. A thing is ours only by its exact place and name, and no link is followed."""

import contextlib
import os
import re
import shutil
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from mams_patches.series.checkouts import upstream, upstream_names
from mams_patches.series.record import RECORD

DAY = 24 * 3600
_HEX = "[0-9a-f]"


@dataclass(frozen=True)
class Kind:
    holds: str
    folders: str | None
    """The pattern of the folders between the kind's own and its files."""
    files: str | None
    """None where an entry is a whole folder."""
    needed_while_running: bool = False
    """Otherwise a job makes a missing entry again when it wants it."""


_COPIES = "|".join(re.escape(upstream(name).folder) for name in upstream_names())
KINDS = {
    "frames": Kind("decoded frames", f"{_HEX}{{2}}", rf"{_HEX}{{32}}\.npz"),
    "tokens": Kind("encoded frames and glances", f"{_HEX}{{2}}", rf"{_HEX}{{32}}\.safetensors"),
    "fingerprints": Kind("hashes of input files", None, rf"{_HEX}{{12}}\.json"),
    "patched": Kind("patched copies of checkouts", f"({_COPIES})-{_HEX}{{16}}", None, True),
    "univl-bert": Kind(
        "BERT in UniVL's layout", f"{_HEX}{{16}}", r"vocab\.txt|bert_config\.json|pytorch_model\.bin", True
    ),
}


@dataclass(frozen=True)
class Entry:
    path: Path
    size: int
    used: float
    """When it was last read or written, as far as the file system records that."""

    def remove(self) -> None:
        # An emptied folder stays, because a job may be about to write into it.
        if self.path.is_dir():
            shutil.rmtree(self.path)
        else:
            self.path.unlink(missing_ok=True)


def entries(root: Path, name: str) -> Iterator[Entry]:
    kind, top = KINDS[name], root / name
    if top.is_symlink() or not top.is_dir():
        return
    for folder in [top] if kind.folders is None else _matching(top, kind.folders):
        if not folder.is_dir():
            continue
        if kind.files is None:
            with contextlib.suppress(FileNotFoundError):
                record = (folder / RECORD).lstat()
                yield Entry(folder, size_of(folder), max(record.st_atime, record.st_mtime))
        else:
            yield from _files(folder, kind.files)


def _files(folder: Path, pattern: str) -> Iterator[Entry]:
    for file in filter(Path.is_file, _matching(folder, rf"{pattern}|\.({pattern})\.\d+\.partial")):
        with contextlib.suppress(FileNotFoundError):
            status = file.lstat()
            # A fresh partial file is being written. An old one is what a killed job left.
            if file.suffix != ".partial" or status.st_mtime < time.time() - DAY:
                yield Entry(file, status.st_size, max(status.st_atime, status.st_mtime))


def _matching(folder: Path, pattern: str) -> list[Path]:
    return [path for path in folder.iterdir() if re.fullmatch(pattern, path.name) and not path.is_symlink()]


def size_of(folder: Path) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(OSError):
                total += Path(parent, name).lstat().st_size
    return total
