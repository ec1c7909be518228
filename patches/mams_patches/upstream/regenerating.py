"""Rewriting a series from a checkout that a maintainer has edited."""

import os
import re
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from itertools import count, groupby
from pathlib import Path

from mams_patches.errors import UserError
from mams_patches.files import atomic_path
from mams_patches.upstream.checkouts import GitError, git, series_folder, succeeds, upstream, working_in
from mams_patches.upstream.patching import (
    FORMAT,
    Entry,
    Patch,
    commit,
    content_hash,
    read_record,
    read_series,
    read_target,
    split_lines,
    with_lf,
)

Edits = dict[str, tuple[bytes | None, bytes]]
"""Each edited file's content at the pinned commit and now."""


@dataclass(frozen=True)
class Regenerated:
    backbone: str
    series: Path
    written: list[str]
    unchanged: list[str]
    removed: list[str]
    left_out: list[str]  # untracked files that are not Python


def regenerate_series(name: str, checkout: Path, reasons: Sequence[str] = (), *, dry_run: bool = False) -> Regenerated:
    """Make the series say what the checkout adds to the pinned commit.

    A reason is `PATH=TEXT` for one file, or plain text for every file that has no patch yet.
    """
    folder = series_folder(name)
    with working_in(checkout):
        old, record = read_series(name), read_record(name, checkout)
        edits, left_out = _edits(checkout, upstream(name).commit, list(old))
        patches = _patches(checkout, folder, edits, old, reasons)
        written = [patch for patch in patches if patch != old.get(patch.entry.path)]
        removed = [patch.file.name for path, patch in old.items() if path not in edits]
        # The checkout holds the series, and must stay revertible after the next one replaces it.
        commit(checkout, record, patches, {}, dry_run)
        if not dry_run:
            for patch in written:
                with atomic_path(patch.file) as partial:
                    partial.write_bytes(_render(patch))
            for file in removed:
                (folder / file).unlink()
    unchanged = [patch.file.name for patch in patches if patch not in written]
    return Regenerated(name, folder, [patch.file.name for patch in written], unchanged, removed, left_out)


def _edits(checkout: Path, pinned: str, patched: list[str]) -> tuple[Edits, list[str]]:
    """With the untracked files that do not count."""
    if not succeeds(checkout, "cat-file", "-e", f"{pinned}^{{commit}}"):
        raise UserError(
            f"{checkout} is not a git checkout that holds commit {pinned}, so there is nothing to compare with; "
            "make the edits in one from `mams fetch`, or in a copy that keeps .git."
        )

    def listed(command: str, *arguments: str) -> set[str]:
        return {os.fsdecode(path) for path in git(checkout, command, "-z", *arguments).split(b"\0") if path}

    upstream_files = listed("ls-tree", "-r", "--name-only", pinned)
    untracked = {path for path in listed("ls-files", "--others", "--exclude-standard") if not _is_litter(path)}
    candidates = listed("diff-index", "--name-only", "--ignore-submodules", pinned, "--")
    candidates |= {*patched, *(path for path in untracked if path.endswith(".py"))}
    edits = {}
    for path in sorted(candidates):
        # A checkout may lack upstream's videos and pictures, and their blobs too.
        if not (checkout / path).exists() and not path.endswith(".py") and path not in patched:
            continue
        before = _pinned_content(checkout, pinned, path) if path in upstream_files else None
        after = read_target(checkout, path)
        if content_hash(before) == content_hash(after) or _is_litter(path):
            continue
        if after is None:
            raise UserError(f"{path} was deleted, but a patch may only add lines; restore it in {checkout}.")
        if b"\0" in after:
            raise UserError(f"{path} is binary, so a patch cannot hold it; undo that change.")
        edits[path] = before, after
    if not edits:
        raise UserError(f"{checkout} does not differ from upstream; edit it first, or check --checkout.")
    return edits, sorted(untracked - candidates)


def _pinned_content(checkout: Path, pinned: str, path: str) -> bytes:
    try:
        return git(checkout, "cat-file", "blob", f"{pinned}:{path}")
    except GitError:
        raise UserError(f"The history in {checkout} lacks upstream's {path}; edit a new `mams fetch` of it.") from None


def _is_litter(path: str) -> bool:
    return any(part == "__pycache__" or part.startswith((".mams-", "..mams-")) for part in path.split("/"))


def _patches(
    checkout: Path, folder: Path, edits: Edits, old: Mapping[str, Patch], reasons: Sequence[str]
) -> list[Patch]:
    hunks = {path: added_hunks(before or b"", after, path) for path, (before, after) in edits.items()}
    stated = _reasons(list(edits), old, reasons)
    numbers = count(1 + max((int(re.split(r"\D", patch.file.name)[0] or 0) for patch in old.values()), default=0))
    patches = []
    for path, (before, after) in edits.items():
        slug = re.sub(r"[^a-z0-9]+", "-", Path(path).stem.lower()).strip("-") or "file"
        file = old[path].file if path in old else folder / f"{next(numbers):04}-{slug}.patch"
        executable = before is None and bool((checkout / path).stat().st_mode & 0o100)
        added = tuple((start, len(lines)) for start, lines in hunks[path].items())
        try:
            entry = Entry(path=path, before=content_hash(before), after=str(content_hash(after)), added=added)
        except ValueError:
            raise UserError(f"{path} is oddly named, so a patch cannot hold it; undo that change.") from None
        patches.append(Patch(file, stated[path], entry, list(hunks[path].values()), executable))
    return sorted(patches, key=lambda patch: patch.file)


def added_hunks(before: bytes, after: bytes, name: str) -> dict[int, list[bytes]]:
    """The insertions that turn `before` into `after`, by their first line's number. Any other change is refused."""
    old, new = split_lines(with_lf(before)), split_lines(with_lf(after))
    blocks = SequenceMatcher(None, old, new, autojunk=False).get_matching_blocks()
    kept = {block.b + offset for block in blocks for offset in range(block.size)}
    if len(kept) < len(old):
        # difflib gives tidier hunks, but like git it can show a pure insertion as a removal and an addition.
        kept = set()
        for index, line in enumerate(new):
            if len(kept) < len(old) and line == old[len(kept)]:
                kept.add(index)
    if len(kept) < len(old):
        matched = {block.a + offset for block in blocks for offset in range(block.size)}
        number, cure = min(set(range(len(old))) - matched) + 1, "restore it, and do the job in a hook"
        if number == len(old) and not before.endswith(b"\n"):
            cure = "it has no newline upstream, so keep it last and do not let your editor add one"
        raise UserError(
            f"{name}: upstream's line {number} was changed or removed, but a patch may only add lines; {cure}."
        )
    runs = (list(run) for is_kept, run in groupby(range(len(new)), kept.__contains__) if not is_kept)
    return {run[0] + 1: new[run[0] : run[-1] + 1] for run in runs}


def _render(patch: Patch) -> bytes:
    """A header, then a zero-context diff that `git apply --unidiff-zero` takes."""
    entry, path = patch.entry, patch.entry.path
    text = textwrap.fill(
        f"Reason: {patch.reason}", 100, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
    )
    text += f"\nFormat: {FORMAT}\nFile: {path}\nBefore: {f'sha256:{entry.before}' if entry.before else 'absent'}\n"
    text += f"After: sha256:{entry.after}\n\ndiff --git a/{path} b/{path}\n"
    if entry.before is None:
        text += f"new file mode {'100755' if patch.executable else '100644'}\n"
    if patch.hunks:
        text += f"--- {f'a/{path}' if entry.before else '/dev/null'}\n+++ b/{path}\n"
    parts, added = [text.encode()], 0
    for (start, length), lines in zip(entry.added, patch.hunks, strict=True):
        parts.append(f"@@ -{start - 1 - added},0 +{start},{length} @@\n".encode())
        parts += [
            b"+" + line + (b"" if line.endswith(b"\n") else b"\n\\ No newline at end of file\n") for line in lines
        ]
        added += length
    return b"".join(parts)


def _reasons(paths: Sequence[str], old: Mapping[str, Patch], given: Sequence[str]) -> dict[str, str]:
    stated = {path: patch.reason for path, patch in old.items()}
    general = []
    for reason in given:
        path, equals, text = reason.partition("=")
        if equals and path in paths:
            stated[path] = text
        elif equals and re.fullmatch(r"\S+\.\w+", path):
            raise UserError(f"--reason names {path}, which is not edited; choose among {', '.join(paths)}.")
        else:
            general.append(reason)
    if len(general) > 1:
        raise UserError("Only one --reason may be plain text; write the others as --reason PATH=TEXT.")
    reasons = {path: " ".join(stated.get(path, "".join(general)).split()) for path in paths}
    if unexplained := [path for path, reason in reasons.items() if not reason]:
        raise UserError(f"No reason is stated for {', '.join(unexplained)}; give --reason TEXT or --reason PATH=TEXT.")
    return reasons
