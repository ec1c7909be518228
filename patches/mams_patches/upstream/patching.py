"""Applying a series to a checkout, reverting it, and reporting which of the two holds."""

import hashlib
import io
import os
import re
import signal
import stat
import textwrap
import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from difflib import SequenceMatcher
from itertools import groupby
from pathlib import Path, PurePosixPath
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, PositiveInt, ValidationError

from mams_patches.errors import UserError
from mams_patches.upstream.checkouts import Upstream, head_commit, series_folder, succeeds, upstream, working_in

NO_NEWLINE = b"\n\\ No newline at end of file\n"
HEADER = re.compile(
    rb"Reason: (?P<reason>\S.*(?:\n .*)*)\n"
    rb"Format: (?P<format>\d+)\n"
    rb"File: (?P<path>.+)\n"
    rb"Before: (?:absent|sha256:(?P<before>[0-9a-f]{64}))\n"
    rb"After: sha256:(?P<after>[0-9a-f]{64})\n\n"
)
HUNK = re.compile(rb"^@@ -\d+,0 \+(\d+),\d+ @@\n((?:\+.*\n)+)(\\ No newline at end of file\n)?", re.MULTILINE)
RECORD = ".mams-patches.json"
FORMAT = 1
FileState = Literal["unpatched", "patched", "outdated", "edited"]
State = Literal["unpatched", "patched", "outdated", "partial", "edited", "wrong-commit", "no-series"]
STAGED_SUFFIX = ".mams-staged"


@dataclass(frozen=True)
class Hunk:
    start: int  # the first added line's number in the patched file, from 1
    lines: tuple[bytes, ...]


def split_lines(content: bytes) -> list[bytes]:
    """Split at LF only, as git does; `bytes.splitlines` also splits at a lone CR."""
    return io.BytesIO(content).readlines()


def with_lf(content: bytes) -> bytes:
    return content.replace(b"\r\n", b"\n")


def content_hash(content: bytes | None) -> str | None:
    """SHA-256 with CRLF read as LF, so both kinds of checkout agree. A missing file has no hash."""
    return None if content is None else hashlib.sha256(with_lf(content)).hexdigest()


def insert_hunks(content: bytes, hunks: Sequence[Hunk]) -> bytes:
    """The added lines end as most of the file's lines do."""
    line_end = b"\r\n" if 2 * content.count(b"\r\n") > content.count(b"\n") else b"\n"
    lines = split_lines(content)
    for hunk in hunks:
        lines[hunk.start - 1 : hunk.start - 1] = [line.replace(b"\n", line_end) for line in hunk.lines]
    return b"".join(lines)


def remove_spans(content: bytes, spans: Sequence[tuple[int, int]]) -> bytes:
    """Each span is a first line number and a count."""
    lines = split_lines(content)
    for start, count in sorted(spans, reverse=True):
        del lines[start - 1 : start - 1 + count]
    return b"".join(lines)


def added_hunks(before: bytes, after: bytes, name: str) -> tuple[Hunk, ...]:
    """The insertions that turn `before` into `after`. Any other change is refused."""
    old, new = split_lines(with_lf(before)), split_lines(with_lf(after))
    blocks = SequenceMatcher(None, old, new, autojunk=False).get_matching_blocks()
    kept = {block.b + offset for block in blocks for offset in range(block.size)}
    if len(kept) < len(old):
        # difflib gives tidier hunks, but can show a pure insertion as a removal and an addition.
        kept = _subsequence_positions(old, new)
    if len(kept) < len(old):
        matched = {block.a + offset for block in blocks for offset in range(block.size)}
        line, cure = min(set(range(len(old))) - matched) + 1, "restore it, and do the job in a hook"
        if line == len(old) and not before.endswith(b"\n"):
            cure = "it has no newline upstream, so keep it last and do not let your editor add one"
        raise UserError(
            f"{name}: upstream's line {line} was changed or removed, but a patch may only add lines; {cure}."
        )
    runs = (list(run) for is_kept, run in groupby(range(len(new)), kept.__contains__) if not is_kept)
    return tuple(Hunk(run[0] + 1, tuple(new[index] for index in run)) for run in runs)


def _subsequence_positions(old: Sequence[bytes], new: Sequence[bytes]) -> set[int]:
    """Where the longest possible prefix of `old` stands, in order, in `new`."""
    positions: set[int] = set()
    for index, line in enumerate(new):
        if len(positions) < len(old) and line == old[len(positions)]:
            positions.add(index)
    return positions


@dataclass(frozen=True)
class Patch:
    name: str
    reason: str
    path: str
    before: str | None  # None where the patch creates the file
    after: str
    hunks: tuple[Hunk, ...]
    executable: bool = False  # of a created file; others keep their mode


def is_plain_path(path: str) -> bool:
    """Whether `path` stays inside a checkout, outside `.git`, and needs no quoting in a diff."""
    parts = path.lower().split("/")
    return path.isprintable() and not set(path) & set('\\"') and not set(parts) & {"", ".", "..", ".git"}


def render(patch: Patch) -> bytes:
    return _header(patch) + _diff(patch)


def _header(patch: Patch) -> bytes:
    reason = textwrap.fill(
        f"Reason: {patch.reason}", 100, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
    )
    before = f"sha256:{patch.before}" if patch.before else "absent"
    return f"{reason}\nFormat: {FORMAT}\nFile: {patch.path}\nBefore: {before}\nAfter: sha256:{patch.after}\n\n".encode()


def _diff(patch: Patch) -> bytes:
    head = f"diff --git a/{patch.path} b/{patch.path}\n"
    if patch.before is None:
        head += f"new file mode {'100755' if patch.executable else '100644'}\n"
    if patch.hunks:
        head += f"--- {f'a/{patch.path}' if patch.before else '/dev/null'}\n+++ b/{patch.path}\n"
    parts, added = [head.encode()], 0
    for hunk in patch.hunks:
        parts.append(f"@@ -{hunk.start - 1 - added},0 +{hunk.start},{len(hunk.lines)} @@\n".encode())
        parts += [b"+" + line + (b"" if line.endswith(b"\n") else NO_NEWLINE) for line in hunk.lines]
        added += len(hunk.lines)
    return b"".join(parts)


def read_patch(file: Path) -> Patch:
    text = with_lf(file.read_bytes())
    header = HEADER.match(text)
    if header is None or int(header["format"]) != FORMAT:
        raise UserError(f"{file} does not start with a patch header of format {FORMAT}; restore it or reinstall MAMS.")
    diff = text[header.end() :]
    patch = Patch(
        name=file.name,
        reason=" ".join(header["reason"].decode(errors="replace").split()),
        path=header["path"].decode(errors="replace"),
        before=header["before"].decode() if header["before"] else None,
        after=header["after"].decode(),
        hunks=tuple(_hunk(*groups) for groups in HUNK.findall(diff)),
        executable=b"\nnew file mode 100755\n" in diff,
    )
    # Writing it back catches context, removals, section text and wrong counts in one comparison.
    if _diff(patch) != diff or not is_plain_path(patch.path):
        raise UserError(f"{file} is not an add-only patch of one file in the checkout; restore it or reinstall MAMS.")
    return patch


def _hunk(start: bytes, body: bytes, no_newline: bytes) -> Hunk:
    return Hunk(int(start), tuple(line[1:] for line in split_lines(body[:-1] if no_newline else body)))


def read_series(name: str) -> dict[str, Patch]:
    """A backbone's patches by the path that each one changes; empty where it has none yet."""
    series: dict[str, Patch] = {}
    for file in sorted(series_folder(name).glob("*.patch")):
        patch = read_patch(file)
        if patch.path in series:
            raise UserError(f"{file} and {series[patch.path].name} both patch {patch.path}; delete one of them.")
        series[patch.path] = patch
    return series


def _plain(path: str) -> str:
    if not is_plain_path(path):
        raise ValueError("not a path inside the checkout")
    return path


PlainPath = Annotated[str, AfterValidator(_plain)]


class Entry(BaseModel):
    """A file with hash `after` has hash `before` once the `added` spans (first line, count) are out."""

    model_config = ConfigDict(frozen=True)

    path: PlainPath
    before: str | None
    after: str
    added: tuple[tuple[PositiveInt, PositiveInt], ...]

    @staticmethod
    def of(patch: Patch) -> "Entry":
        added = tuple((hunk.start, len(hunk.lines)) for hunk in patch.hunks)
        return Entry(path=patch.path, before=patch.before, after=patch.after, added=added)


class Versioned(BaseModel):
    format: int


class Record(Versioned):
    format: int = FORMAT
    backbone: str
    files: tuple[Entry, ...] = ()  # during an upgrade, a path has both its old and its new entry
    created_folders: tuple[PlainPath, ...] = ()

    def encode(self) -> bytes | None:
        """The file's content; an unpatched checkout has no record."""
        return self.model_dump_json(indent=2).encode() + b"\n" if self.files else None


def read_record(name: str, checkout: Path) -> Record:
    file = checkout / RECORD
    if not file.exists():
        return Record(backbone=name)
    text = file.read_bytes()
    try:
        if (version := Versioned.model_validate_json(text).format) > FORMAT:
            raise UserError(f"{file} has format {version}, written by a newer MAMS; upgrade MAMS.")
        record = Record.model_validate_json(text)
    except ValidationError:
        raise UserError(f"{file} is damaged; delete it and run the command again.") from None
    if record.backbone != name:
        raise UserError(f"{checkout} is patched for {record.backbone}, not {name}; check the name and --checkout.")
    return record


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
