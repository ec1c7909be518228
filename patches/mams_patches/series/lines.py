"""Adding and removing whole lines of a file, as bytes, whatever its line ends."""

import hashlib
import io
from collections.abc import Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from itertools import groupby

from mams_patches.errors import UserError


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
