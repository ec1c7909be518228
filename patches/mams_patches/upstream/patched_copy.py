"""A patched copy of a checkout in the cache. Source is copied; data and weights are linked."""

import atexit
import functools
import hashlib
import logging
import os
import shutil
import tempfile
from collections import deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from mams_patches.errors import UserError
from mams_patches.files import cache_dir, can_write_in, hold_cache
from mams_patches.upstream.checkouts import find_checkout, upstream_names, working_in
from mams_patches.upstream.patching import (
    RECORD,
    STAGED_SUFFIX,
    Record,
    Survey,
)

log = logging.getLogger(__name__)
LEFT_OUT = {".git", "__pycache__", ".mypy_cache", ".pytest_cache", ".ruff_cache"}
SETTINGS_SUFFIXES = {"", ".cfg", ".json", ".md", ".sh", ".toml", ".txt", ".yaml", ".yml"}
LARGEST_SETTINGS_FILE = 2**20
DATA_FOLDER_BYTES = 8 * 2**20
DATA_FOLDER_ENTRIES = 2000


@dataclass(frozen=True)
class Item:
    path: Path  # relative to the checkout
    content: bytes | None = None  # None for a link to the original
    executable: bool = False


def patched_checkout(name: str, explicit: Path | None = None) -> Path:
    """The checkout itself if it holds the current series, else a patched copy in the cache. Treat it as read-only."""
    with working_in(checkout := find_checkout(name, explicit)):
        (found := Survey(name, checkout)).require_patchable()
        if found.state == "patched":
            return checkout
        # The source is read once, so that a copy holds exactly the bytes that it is named after.
        items = _patched_items(found)
    # The original's path counts because the links lead there.
    identity = hashlib.sha256(ascii((str(checkout), items)).encode()).hexdigest()[:16]
    copy = _store() / f"{found.upstream.folder}-{identity}"
    hold_cache()
    if not can_write_in(copy.parent) and not _is_intact(copy, items):
        copy = _temporary_store() / copy.name
    with working_in(copy.parent, create=True):
        if not _is_intact(copy, items):
            log.info("Patching a copy of %s in %s", checkout, copy)
            _build(copy, checkout, items)
    return copy


def _patched_items(found: Survey) -> list[Item]:
    record = Record(backbone=found.upstream.name, files=tuple(patch.entry for patch in found.series.values()))
    items = [Item(Path(RECORD), record.encode())]
    for target in found.targets:
        if (content := target.patched()) is not None:
            executable = os.access(found.checkout / target.path, os.X_OK) or (target.patch and target.patch.executable)
            items.append(Item(Path(target.path), content, bool(executable)))
    rewritten = {found.checkout / path for path in (RECORD, *(target.path for target in found.targets))}
    return [*items, *_walk(found.checkout, found.checkout, rewritten)]


def _store() -> Path:
    return cache_dir().resolve() / "patched"


@functools.cache
def _temporary_store() -> Path:
    """It stands in for a cache that cannot be written, until this process ends."""
    folder = Path(tempfile.mkdtemp(prefix="mams-patched-")).resolve()
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def _walk(checkout: Path, folder: Path, targets: Collection[Path]) -> Iterator[Item]:
    cache = (_store(), _store().parent)  # which a user may have put inside the checkout
    for path in sorted(folder.iterdir()):
        if path.name in LEFT_OUT or path.name.endswith(STAGED_SUFFIX) or path in (*cache, *targets):
            continue
        if path.is_dir() and (any(path in target.parents for target in targets) or not _is_data_folder(path)):
            yield from _walk(checkout, path, targets)
        elif _is_source_file(path):
            yield Item(path.relative_to(checkout), path.read_bytes(), bool(path.stat().st_mode & 0o100))
        else:
            yield Item(path.relative_to(checkout))


def _is_source_file(path: Path) -> bool:
    if not path.is_file() or not os.access(path, os.R_OK):
        return False
    return path.suffix == ".py" or (path.suffix in SETTINGS_SUFFIXES and path.stat().st_size <= LARGEST_SETTINGS_FILE)


def _is_data_folder(folder: Path) -> bool:
    """Whether to link the folder whole. The search is bounded, because a folder of frames holds millions."""
    if folder.is_symlink() or not os.access(folder, os.R_OK | os.X_OK):
        return True
    if (folder / "pyvenv.cfg").exists() or (folder / "conda-meta").exists():
        return True
    pending, entries, size = deque([os.fspath(folder)]), 0, 0
    while pending:
        with os.scandir(pending.popleft()) as listing:
            for entry in listing:
                if entry.name.endswith(".py"):
                    return False
                if (entries := entries + 1) > DATA_FOLDER_ENTRIES:
                    return True
                if entry.is_dir(follow_symlinks=False) and os.access(entry, os.R_OK | os.X_OK):
                    pending.append(entry.path)
                size += entry.stat(follow_symlinks=False).st_size
    return size > DATA_FOLDER_BYTES


def _is_intact(copy: Path, items: list[Item]) -> bool:
    """False also where someone edited the copy, or a cache cleaner took part of it."""
    try:
        return all(
            (copy / item.path).is_symlink() if item.content is None else (copy / item.path).read_bytes() == item.content
            for item in items
        )
    except OSError:
        return False


def _build(copy: Path, checkout: Path, items: list[Item]) -> None:
    # One name for every build, so that the next one clears what a killed one left.
    partial = copy.with_name(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    for item in items:
        file = partial / item.path
        file.parent.mkdir(parents=True, exist_ok=True)
        if item.content is None:
            file.symlink_to(checkout / item.path)
        else:
            file.touch(0o777 if item.executable else 0o666)
            file.write_bytes(item.content)
    shutil.rmtree(copy, ignore_errors=True)
    partial.rename(copy)


def checkout_for(backbone: str, explicit: Path | None) -> Path | None:
    """The patched checkout of a backbone that needs one."""
    if backbone in upstream_names():
        return patched_checkout(backbone, explicit)
    if explicit is not None:
        raise UserError(f"the {backbone} backbone needs no checkout; leave out --checkout")
    return None
