"""Reading what state a checkout is in. Nothing here writes."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from mams_patches.errors import UserError
from mams_patches.series.catalog import Upstream, upstream
from mams_patches.series.git import head_commit, succeeds
from mams_patches.series.lines import content_hash, remove_spans
from mams_patches.series.locking import working_in
from mams_patches.series.patchfile import Patch, read_series
from mams_patches.series.record import Entry, Record, read_record

FileState = Literal["unpatched", "patched", "outdated", "edited"]
State = Literal["unpatched", "patched", "outdated", "partial", "edited", "wrong-commit", "no-series"]


@dataclass(frozen=True)
class Target:
    """A file that the series or the record names. Content is None where the file does not exist."""

    path: str
    state: FileState
    content: bytes | None
    original: bytes | None  # the content without our lines, where they can be told apart
    expected: str | None  # the hash that an edited file should have had

    def mismatch(self) -> str:
        found = content_hash(self.content)
        has = f"has sha256 {found}" if found else "is missing"
        return f"{self.path} {has}, expected {f'sha256 {self.expected}' if self.expected else 'no such file'}"


@dataclass(frozen=True)
class Survey:
    upstream: Upstream
    checkout: Path
    series: Mapping[str, Patch]
    record: Record
    targets: Sequence[Target]
    commit: str | None
    state: State

    @property
    def message(self) -> str:
        """One line on the state, with the cure where one is needed."""
        name, pinned = self.upstream.name, self.upstream.commit
        mismatches = "; ".join(target.mismatch() for target in self.targets if target.state == "edited")
        return {
            "unpatched": f"{self.checkout} is unpatched; `mams apply-patches {name}` patches it.",
            "patched": f"{self.checkout} holds the current {name} series.",
            "outdated": f"{self.checkout} holds another release's series; `mams apply-patches {name}` upgrades it.",
            "partial": f"{self.checkout} holds part of the series; "
            f"`mams apply-patches {name}` completes it and `mams revert-patches {name}` removes it.",
            "edited": f"In {self.checkout}, {mismatches}. "
            f"Undo the edit, or use a clean checkout of {self.upstream.folder} at {pinned}.",
            "wrong-commit": f"{self.checkout} is at commit {self.commit}, expected {pinned}"
            f"{f' ({mismatches})' if mismatches else ''}. Run `git checkout {pinned}` there, "
            f"or get another checkout with `mams fetch {name} --checkout DIR`.",
            "no-series": f"This MAMS has no patch series for {name}; upgrade MAMS, "
            f"or write one with `mams regenerate-patches {name} --checkout DIR`.",
        }[self.state]

    def require_patchable(self) -> None:
        if self.state in ("edited", "wrong-commit", "no-series"):
            raise UserError(self.message)


@contextmanager
def surveyed(name: str, checkout: Path) -> Iterator[Survey]:
    """The checkout is locked, and so stays as it was found, until the block ends."""
    with working_in(checkout):
        yield _survey(name, checkout)


def _survey(name: str, checkout: Path) -> Survey:
    """Files are judged by their hashes alone, so a record that is ahead of them or behind them does no harm."""
    source, series, record = upstream(name), read_series(name), read_record(name, checkout)
    paths = dict.fromkeys([*series, *(entry.path for entry in record.files)])
    targets = [_target(checkout, path, series.get(path), record) for path in paths]
    commit = head_commit(checkout)
    state = _series_state(series, targets)
    if series and commit not in (None, source.commit):
        # Users may commit the patches and carry on from there.
        ours = any(target.content != target.original for target in targets) or bool(record.files)
        if not (ours and succeeds(checkout, "merge-base", "--is-ancestor", source.commit, "HEAD")):
            state = "wrong-commit"
    return Survey(source, checkout, series, record, targets, commit, state)


def read_target(checkout: Path, path: str) -> bytes | None:
    file = checkout / path
    if file.resolve() != checkout.resolve() / path:
        raise UserError(f"{file} is reached through a symbolic link; replace the link with a copy of what it names.")
    return file.read_bytes() if file.exists() else None


def _target(checkout: Path, path: str, patch: Patch | None, record: Record) -> Target:
    content = read_target(checkout, path)
    found = content_hash(content)
    recorded = [entry for entry in record.files if entry.path == path]
    # The current series comes first, and also recognises a checkout that was patched with `git apply`.
    known = [Entry.of(patch), *recorded] if patch else recorded
    applied = next((entry for entry in known if entry.after == found), None)
    original = content
    if applied and content is not None:
        original = remove_spans(content, applied.added) if applied.before else None
        if content_hash(original) != applied.before:
            raise UserError(f"The account of the lines added to {checkout / path} is damaged; restore that file.")
    state: FileState
    if content_hash(original) != known[0].before:
        state = "edited"
    elif applied:
        state = "patched" if patch and applied.after == patch.after else "outdated"
    else:
        state = "unpatched"
    return Target(path, state, content, original, recorded[-1].after if recorded and not applied else known[0].before)


def _series_state(series: Mapping[str, Patch], targets: Sequence[Target]) -> State:
    if not series:
        return "no-series"
    states = {target.state for target in targets if target.path in series or target.state != "unpatched"}
    if "edited" in states:
        return "edited"
    if "outdated" in states:
        return "outdated"
    return states.pop() if len(states) == 1 else "partial"
