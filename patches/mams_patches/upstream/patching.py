"""Applying a series to a checkout, reverting it, and reporting which of the two holds.

A patch only adds whole lines to one file, and hashes stand in for its context. So applying it needs no git, and what
it added can be taken out again from the checkout's record alone.
"""

import hashlib
import io
import os
import re
import shutil
import signal
import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, Field, PositiveInt, ValidationError

from mams_patches.errors import UserError
from mams_patches.upstream.checkouts import head_commit, series_folder, succeeds, upstream, working_in

RECORD = ".mams-patches.json"
FORMAT = 1
STAGED_SUFFIX = ".mams-staged"
_HEADER = re.compile(
    rb"Reason: (?P<reason>\S.*(?:\n .*)*)\nFormat: %d\nFile: (?P<path>.+)\n"
    rb"Before: (?:absent|sha256:(?P<before>\w{64}))\nAfter: sha256:(?P<after>\w{64})\n\n"
    rb"diff --git .*\n(?:new file mode (?P<mode>\d+)\n)?(?:--- .*\n\+\+\+ .*\n)?" % FORMAT
)
_HUNK = re.compile(rb"@@ -\d+,0 \+(\d+),\d+ @@\n((?:\+.*\n)+)(\\ No newline at end of file\n)?")

State = Literal["unpatched", "patched", "outdated", "partial", "edited", "wrong-commit", "no-series"]


def split_lines(content: bytes) -> list[bytes]:
    """Split at LF only, as git does; `bytes.splitlines` also splits at a lone CR."""
    return io.BytesIO(content).readlines()


def with_lf(content: bytes) -> bytes:
    return content.replace(b"\r\n", b"\n")


def content_hash(content: bytes | None) -> str | None:
    """SHA-256 with CRLF read as LF, so both kinds of checkout agree. A missing file has no hash."""
    return None if content is None else hashlib.sha256(with_lf(content)).hexdigest()


def _plain(path: str) -> str:
    """It must stay inside a checkout, outside `.git`, and need no quoting in a diff."""
    if not path.isprintable() or set(path) & set('\\"') or set(path.lower().split("/")) & {"", ".", "..", ".git"}:
        raise ValueError("not a path inside the checkout")
    return path


class Entry(BaseModel, frozen=True):
    """A file with hash `after` has hash `before` once the `added` spans (first line, count) are out."""

    path: Annotated[str, AfterValidator(_plain)]
    before: str | None  # None where the patch creates the file
    after: str
    added: tuple[tuple[PositiveInt, PositiveInt], ...]

    def revert(self, content: bytes) -> bytes | None:
        lines = split_lines(content)
        for start, count in sorted(self.added, reverse=True):
            del lines[start - 1 : start - 1 + count]
        return b"".join(lines) if self.before else None


class Record(BaseModel):
    """What a patched checkout keeps, from which any later release can take the patches out."""

    format: int = Field(default=FORMAT, le=FORMAT)
    backbone: str
    files: tuple[Entry, ...] = ()  # during an upgrade, a path has both its old and its new entry
    created_folders: tuple[Annotated[str, AfterValidator(_plain)], ...] = ()

    def encode(self) -> bytes | None:
        """The file's content; an unpatched checkout has no record."""
        return self.model_dump_json(indent=2).encode() + b"\n" if self.files else None


def read_record(name: str, checkout: Path) -> Record:
    if not (file := checkout / RECORD).exists():
        return Record(backbone=name)
    try:
        record = Record.model_validate_json(file.read_bytes())
    except ValidationError as error:
        if error.errors()[0]["type"] == "less_than_equal":
            raise UserError(f"{file} was written by a newer MAMS; upgrade MAMS.") from None
        raise UserError(f"{file} is damaged; delete it and run the command again.") from None
    if record.backbone != name:
        raise UserError(f"{checkout} is patched for {record.backbone}, not {name}; check the name and --checkout.")
    return record


@dataclass(frozen=True)
class Patch:
    file: Path
    reason: str
    entry: Entry
    hunks: Sequence[list[bytes]]  # the lines of each of the entry's spans
    executable: bool  # of a created file; others keep their mode

    def apply(self, content: bytes) -> bytes:
        """The added lines end as most of the file's lines do."""
        line_end = b"\r\n" if 2 * content.count(b"\r\n") > content.count(b"\n") else b"\n"
        lines = split_lines(content)
        for (start, _), hunk in zip(self.entry.added, self.hunks, strict=True):
            lines[start - 1 : start - 1] = [line.replace(b"\n", line_end) for line in hunk]
        if content_hash(patched := b"".join(lines)) != self.entry.after:
            raise UserError(f"{self.file} does not give the hash in its header; restore it or reinstall MAMS.")
        return patched


def _read_patch(file: Path) -> Patch:
    if (header := _HEADER.match(text := with_lf(file.read_bytes()))) is None:
        raise UserError(f"{file} does not start with a patch header of format {FORMAT}; restore it or reinstall MAMS.")
    found = _HUNK.findall(diff := text[header.end() :])
    hunks = [[line[1:] for line in split_lines(body[:-1] if no_newline else body)] for _, body, no_newline in found]
    added = [(int(start), len(hunk)) for (start, _, _), hunk in zip(found, hunks, strict=True)]
    if not _HUNK.sub(b"", diff):  # Context, a removal or section text would be left over.
        with suppress(ValidationError):
            entry = Entry.model_validate({**header.groupdict(), "added": added})
            reason = " ".join(header["reason"].decode(errors="replace").split())
            return Patch(file, reason, entry, hunks, header["mode"] == b"100755")
    raise UserError(f"{file} is not an add-only patch of one file in the checkout; restore it or reinstall MAMS.")


def read_series(name: str) -> dict[str, Patch]:
    """A backbone's patches by the path that each one changes; empty where it has none yet."""
    series: dict[str, Patch] = {}
    for patch in map(_read_patch, sorted(series_folder(name).glob("*.patch"))):
        if (first := series.setdefault(patch.entry.path, patch)) is not patch:
            raise UserError(f"{patch.file} and {first.file.name} both patch {first.entry.path}; delete one of them.")
    return series


def read_target(checkout: Path, path: str) -> bytes | None:
    file = checkout / path
    if file.resolve() != checkout.resolve() / path:
        raise UserError(f"{file} is reached through a symbolic link; replace the link with a copy of what it names.")
    return file.read_bytes() if file.exists() else None


class Target:
    """A file that the series or the record names, judged by its hash alone. A missing one has None for content."""

    def __init__(self, checkout: Path, path: str, patch: Patch | None, record: Record) -> None:
        self.path, self.patch, self.content = path, patch, read_target(checkout, path)
        self.recorded = [entry for entry in record.files if entry.path == path]
        # The current series comes first, and also recognises a checkout that was patched with `git apply`.
        known = [patch.entry, *self.recorded] if patch else self.recorded
        applied = next((entry for entry in known if entry.after == content_hash(self.content)), None)
        self.original = applied.revert(self.content or b"") if applied else self.content
        """The content without our lines, where they can be told apart."""
        if applied and content_hash(self.original) != applied.before:
            raise UserError(f"The account of the lines added to {checkout / path} is damaged; restore that file.")
        self.expected = self.recorded[-1].after if self.recorded and not applied else known[0].before
        self.state: State = "unpatched"
        if content_hash(self.original) != known[0].before:
            self.state = "edited"
        elif applied:
            self.state = "patched" if patch and applied is patch.entry else "outdated"

    def patched(self) -> bytes | None:
        """The content under the current series."""
        if self.patch is None:
            return self.original
        return self.content if self.state == "patched" else self.patch.apply(self.original or b"")

    def mismatch(self) -> str:
        has = "is missing" if self.content is None else f"has sha256 {content_hash(self.content)}"
        return f"{self.path} {has}, expected {f'sha256 {self.expected}' if self.expected else 'no such file'}"


class Survey:
    """The state of a checkout, read under the caller's lock. The record may be ahead of the files or behind them."""

    def __init__(self, name: str, checkout: Path) -> None:
        self.upstream = upstream(name)
        self.checkout, self.commit = checkout, head_commit(checkout)
        self.series, self.record = read_series(name), read_record(name, checkout)
        paths = dict.fromkeys([*self.series, *(entry.path for entry in self.record.files)])
        self.targets = [Target(checkout, path, self.series.get(path), self.record) for path in paths]
        self.state = self._state()

    def _state(self) -> State:
        if not self.series:
            return "no-series"
        if self.commit not in (None, pinned := self.upstream.commit):
            # Users may commit the patches and carry on from there.
            ours = self.record.files or any(target.content != target.original for target in self.targets)
            if not (ours and succeeds(self.checkout, "merge-base", "--is-ancestor", pinned, "HEAD")):
                return "wrong-commit"
        states = {target.state for target in self.targets if target.patch or target.state != "unpatched"}
        if states & {"edited", "outdated"}:
            return "edited" if "edited" in states else "outdated"
        return states.pop() if len(states) == 1 else "partial"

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


def patch_status(name: str, checkout: Path) -> Survey:
    with working_in(checkout):
        return Survey(name, checkout)


def apply_series(name: str, checkout: Path, *, dry_run: bool = False) -> list[str]:
    """Bring the checkout to the current series, from none, part of it or an older one. Returns the changed paths."""
    with working_in(checkout):
        (found := Survey(name, checkout)).require_patchable()
        contents = {target.path: target.patched() for target in found.targets}
        return commit(checkout, found.record, found.series.values(), contents, dry_run)


def revert_series(name: str, checkout: Path, *, dry_run: bool = False) -> list[str]:
    """Take out whichever series the checkout holds, at any commit. Returns the changed paths."""
    with working_in(checkout):
        if not (found := Survey(name, checkout)).targets:
            raise UserError(found.message)
        for target in found.targets:
            # An older release may have patched another upstream version of the file.
            originals = [entry.before for entry in target.recorded]
            # Without a record, any edited target may hold our lines.
            may_hold_our_lines = originals or not found.record.files
            if target.state == "edited" and may_hold_our_lines and content_hash(target.original) not in originals:
                raise UserError(f"In {checkout}, {target.mismatch()}. Undo the edit, or restore upstream's file.")
        return commit(checkout, found.record, [], {target.path: target.original for target in found.targets}, dry_run)


def commit(
    checkout: Path, old: Record, series: Collection[Patch], contents: Mapping[str, bytes | None], dry_run: bool
) -> list[str]:
    """Give files their `contents` and record `series`, under the caller's lock. Returns the changed paths.

    No file system renames several files at once. So the record first learns both the old and the new content. An error
    puts the old files back, and a signal waits. After SIGKILL each file is whole and known to the record, so the next
    apply or revert finishes the job.
    """
    files = tuple(patch.entry for patch in series)
    both = tuple(dict.fromkeys(old.files + files))
    before = {path: content for path in contents if (content := read_target(checkout, path)) != contents[path]}
    staged = [_staged(checkout / path) for path in (RECORD, *(entry.path for entry in both))]
    if not before and files == old.files and not any(map(Path.exists, staged)):
        return []
    for path in (RECORD, *before):
        folder = next(parent for parent in (checkout / path).parents if parent.exists())
        # The mode is checked too, because os.access lets root write anywhere.
        if not os.access(folder, os.W_OK) or not folder.stat().st_mode & 0o222:
            raise UserError(f"{folder} is read-only; make it writable, or give a writable copy with --checkout.")
    if dry_run:
        return list(before)

    parents = {str(parent) for entry in files for parent in PurePosixPath(entry.path).parents}
    folders = sorted({*old.created_folders, *(folder for folder in parents if not (checkout / folder).exists())})
    executables = {patch.entry.path for patch in series if patch.executable}
    executables |= {path for path in before if os.access(checkout / path, os.X_OK)}  # in case they are put back

    def record(entries: tuple[Entry, ...], created: tuple[str, ...]) -> None:
        _write(checkout, {RECORD: Record(backbone=old.backbone, files=entries, created_folders=created).encode()})

    def settle(entries: tuple[Entry, ...]) -> None:
        for file in staged:
            file.unlink(missing_ok=True)
        for folder in reversed(folders):
            with suppress(OSError):  # A patch or the user keeps something there.
                (checkout / folder).rmdir()
        record(entries, tuple(folder for folder in folders if (checkout / folder).exists()))

    with _signals_deferred():
        try:
            record(both, tuple(folders))
            _write(checkout, contents, executables)
        except BaseException:
            _write(checkout, before, executables)
            settle(old.files)
            raise
        settle(files)
    return list(before)


def _staged(file: Path) -> Path:
    return file.with_name(f".{file.name}{STAGED_SUFFIX}")


def _write(checkout: Path, contents: Mapping[str, bytes | None], executables: Collection[str] = ()) -> None:
    """Every new file is written beside its target, and only then are they renamed. None removes a file."""
    changes = {path: content for path, content in contents.items() if content != read_target(checkout, path)}
    with ExitStack() as cleanup:
        for path, content in changes.items():
            if content is not None:
                cleanup.callback(_staged(checkout / path).unlink, missing_ok=True)
                _stage(checkout / path, content, path in executables)
        for path, content in changes.items():
            if content is None:
                (checkout / path).unlink()
            else:
                _staged(checkout / path).replace(checkout / path)


def _stage(file: Path, content: bytes, executable: bool) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    (staged := _staged(file)).unlink(missing_ok=True)
    staged.touch(0o777 if executable else 0o666, exist_ok=False)
    with staged.open("wb") as out:
        out.write(content)
        out.flush()
        os.fsync(out.fileno())
    if file.exists():
        with suppress(OSError):  # Only root may give a file away.
            os.chown(staged, file.stat().st_uid, file.stat().st_gid)
        shutil.copymode(file, staged)


@contextmanager
def _signals_deferred() -> Iterator[None]:
    """Ctrl-C, `kill` and a closed terminal take effect when the block is over."""
    with ExitStack() as afterwards, ExitStack() as handlers:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                previous = signal.signal(number, lambda caught, _: afterwards.callback(signal.raise_signal, caught))
                handlers.callback(signal.signal, number, previous or signal.SIG_DFL)
        yield
