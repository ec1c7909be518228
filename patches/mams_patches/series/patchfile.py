"""The text of a patch: a header, then a zero-context diff that only adds lines to one file."""

import re
import textwrap
from dataclasses import dataclass
from pathlib import Path

from mams_patches.errors import UserError
from mams_patches.series.catalog import series_folder
from mams_patches.series.lines import Hunk, split_lines, with_lf

FORMAT = 1
NO_NEWLINE = b"\n\\ No newline at end of file\n"
HEADER = re.compile(
    rb"Reason: (?P<reason>\S.*(?:\n .*)*)\n"
    rb"Format: (?P<format>\d+)\n"
    rb"File: (?P<path>.+)\n"
    rb"Before: (?:absent|sha256:(?P<before>[0-9a-f]{64}))\n"
    rb"After: sha256:(?P<after>[0-9a-f]{64})\n\n"
)
HUNK = re.compile(rb"^@@ -\d+,0 \+(\d+),\d+ @@\n((?:\+.*\n)+)(\\ No newline at end of file\n)?", re.MULTILINE)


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
