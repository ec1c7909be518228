"""Applying a series to a checkout, reverting it, and reporting which of the two holds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from mams_patches.errors import UserError
from mams_patches.series.catalog import series_folder
from mams_patches.series.lines import content_hash, insert_hunks
from mams_patches.series.locking import working_in
from mams_patches.series.record import Entry
from mams_patches.series.survey import FileState, State, Survey, Target, survey
from mams_patches.series.transaction import Change, commit, has_leftovers, require_writable


@dataclass(frozen=True)
class Status:
    backbone: str
    checkout: Path
    state: State
    message: str
    commit: str | None
    expected_commit: str
    files: dict[str, FileState]


def patch_status(name: str, checkout: Path) -> Status:
    with working_in(checkout):
        found = survey(name, checkout)
    files = {target.path: target.state for target in found.targets}
    return Status(name, checkout, found.state, found.describe(), found.commit, found.upstream.commit, files)


def apply_series(name: str, checkout: Path, *, dry_run: bool = False) -> list[str]:
    """Bring the checkout to the current series, from none, part of it or an older one. Returns the changed paths."""
    with working_in(checkout):
        found = survey(name, checkout)
        found.require_patchable()
        contents = {target.path: _patched_content(found, target) for target in found.targets}
        return _move_to(found, contents, [Entry.of(patch) for patch in found.series.values()], dry_run)


def revert_series(name: str, checkout: Path, *, dry_run: bool = False) -> list[str]:
    """Take out whichever series the checkout holds, at any commit. Returns the changed paths."""
    with working_in(checkout):
        found = survey(name, checkout)
        if not found.targets:
            raise UserError(found.describe())
        recorded = {entry.path for entry in found.record.files}
        for target in found.targets:
            # Without a record, any edited target may hold our lines.
            may_hold_our_lines = target.path in recorded or not recorded
            if target.state == "edited" and may_hold_our_lines and not _can_restore(found, target):
                raise UserError(f"In {checkout}, {target.mismatch()}. Undo the edit, or restore upstream's file.")
        return _move_to(found, {target.path: target.original for target in found.targets}, [], dry_run)


def _can_restore(found: Survey, target: Target) -> bool:
    """True also where an older release patched another upstream version of the file."""
    original = content_hash(target.original)
    return any(entry.path == target.path and entry.before == original for entry in found.record.files)


def _patched_content(found: Survey, target: Target) -> bytes | None:
    patch = found.series.get(target.path)
    if patch is None:
        return target.original
    if target.state == "patched":
        return target.content
    content = insert_hunks(target.original or b"", patch.hunks)
    if content_hash(content) != patch.after:
        file = series_folder(found.upstream.name) / patch.name
        raise UserError(f"{file} does not give the hash in its header; restore it or reinstall MAMS.")
    return content


def _move_to(found: Survey, contents: Mapping[str, bytes | None], entries: Sequence[Entry], dry_run: bool) -> list[str]:
    executables = {path for path, patch in found.series.items() if patch.executable}
    changes = {
        target.path: Change(target.content, contents[target.path], target.path in executables)
        for target in found.targets
        if contents[target.path] != target.content
    }
    if changes or tuple(entries) != found.record.files or has_leftovers(found.checkout, found.record):
        require_writable(found.checkout, changes)
        if not dry_run:
            commit(found.checkout, changes, found.record, entries)
    return list(changes)
