"""Finding out that a stored file is lost or damaged, before a model is built from it."""

import hashlib
import json
import zipfile
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from mams_patches.errors import UserError
from mams_patches.files import reading

Checksums = dict[str, str]
"""The SHA-256 of each file, by its path from a folder."""


def checksums_of(folder: Path, files: Iterable[Path]) -> Checksums:
    files = sorted(path for path in files if path.is_file())
    with ThreadPoolExecutor() as pool:  # A stopped job has seconds left, and gigabytes for each rank.
        return dict(zip((path.relative_to(folder).as_posix() for path in files), pool.map(sha256, files), strict=True))


def sha256(path: Path) -> str:
    with reading(path), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def verify(folder: Path, names: Iterable[str], checksums: Mapping[str, str]) -> None:
    """Release 0.1 recorded no checksums. Of such a file, only the form can be checked."""
    for name in names:
        path = folder / name
        with reading(path):
            if sha256(path) != checksums[name] if name in checksums else not _is_whole(path):
                fault = "it differs from its recorded checksum" if name in checksums else "it is cut or overwritten"
                raise _damaged(path, fault if path.stat().st_size else "it is empty")


def verify_word_count(assets: Path) -> None:
    """Without a checksum, a vocabulary that was cut after a line shows only against the configuration beside it."""
    for config in assets.rglob("*config.json"):
        if (vocabulary := config.with_name("vocab.txt")).is_file():
            found, expected = vocabulary.read_bytes().count(b"\n"), json.loads(config.read_bytes()).get("vocab_size", 0)
            if found < expected:
                raise _damaged(vocabulary, f"it has {found} of its {expected} lines")


def _damaged(path: Path, fault: str) -> UserError:
    return UserError(f"{path} is damaged: {fault}; restore it from a copy")


def _is_whole(path: Path) -> bool:
    with path.open("rb") as file:
        try:
            if path.suffix == ".json":
                json.load(file)
            elif path.suffix == ".txt":
                return (text := file.read().decode()).endswith("\n") and "\0" not in text
            elif path.suffix == ".pt":
                return zipfile.ZipFile(file).testzip() is None
        except (ValueError, zipfile.BadZipFile):
            return False
    return True
