"""Writing files so that a crash leaves the old one or the new one, never half of either."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mams_patches.errors import UserError


@contextmanager
def atomic_path(target: Path) -> Iterator[Path]:
    """Yield a path to write to. It replaces `target` when the block ends without an error."""
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{target.name}.{os.getpid()}.partial")
    try:
        yield partial
        with partial.open("rb+") as written:
            os.fsync(written.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def write_text(target: Path, text: str) -> None:
    with atomic_path(target) as partial:
        partial.write_text(text, encoding="utf-8", newline="\n")


def write_json(target: Path, value: Any) -> None:
    write_text(target, json.dumps(value, indent=2) + "\n")


def write_json_lines(target: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    write_text(target, "".join(json.dumps(row) + "\n" for row in rows))


def read_record(path: Path, newest_format: int) -> dict[str, Any]:
    """One of our JSON files, each of which states its `format`."""
    try:
        record = json.loads(path.read_bytes())
        is_newer = record["format"] > newest_format
    except FileNotFoundError:
        raise UserError(f"{path} is missing") from None
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged: {type(error).__name__}: {error}") from None
    if is_newer:
        raise UserError(f"{path} has format {record['format']}, from a newer release; upgrade mams")
    return dict(record)


def cache_dir() -> Path:
    """Where files that can be made again are kept."""
    return Path(os.environ.get("MAMS_CACHE_DIR") or "~/.cache/mams").expanduser()
