"""Applying a series to a checkout, reverting it, and reporting which of the two holds."""

from pathlib import Path

from mams_patches.errors import UserError
from mams_patches.series.catalog import series_folder
from mams_patches.series.lines import content_hash, insert_hunks
from mams_patches.series.survey import Survey, Target, surveyed
from mams_patches.series.transaction import commit


def patch_status(name: str, checkout: Path) -> Survey:
    with surveyed(name, checkout) as found:
        return found


def apply_series(name: str, checkout: Path, *, dry_run: bool = False) -> list[str]:
    """Bring the checkout to the current series, from none, part of it or an older one. Returns the changed paths."""
    with surveyed(name, checkout) as found:
        found.require_patchable()
        contents = {target.path: _patched_content(found, target) for target in found.targets}
        return commit(checkout, found.record, found.series.values(), contents, dry_run)


def revert_series(name: str, checkout: Path, *, dry_run: bool = False) -> list[str]:
    """Take out whichever series the checkout holds, at any commit. Returns the changed paths."""
    with surveyed(name, checkout) as found:
        if not found.targets:
            raise UserError(found.message)
        for target in found.targets:
            # An older release may have patched another upstream version of the file.
            originals = [entry.before for entry in found.record.files if entry.path == target.path]
            # Without a record, any edited target may hold our lines.
            may_hold_our_lines = originals or not found.record.files
            if target.state == "edited" and may_hold_our_lines and content_hash(target.original) not in originals:
                raise UserError(f"In {checkout}, {target.mismatch()}. Undo the edit, or restore upstream's file.")
        return commit(checkout, found.record, [], {target.path: target.original for target in found.targets}, dry_run)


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
