"""The run folder, and finding out that a file in it is lost or damaged. docs/formats.md describes it."""

import json
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self, TypeVar

import filelock
from pydantic import TypeAdapter, ValidationError

from mams_core import MamsConfig
from mams_patches.errors import UserError
from mams_patches.files import RECORD, is_run, read_record, reading, sha256, write_json

FORMAT = 1
RecordT = TypeVar("RecordT")
Checksums = dict[str, str]
"""The SHA-256 of each file, by its path from a folder."""


@dataclass(frozen=True)
class Run:
    folder: Path
    backbone: str
    method: str
    size: str
    seed: int
    settings: dict[str, Any]
    mams: MamsConfig | None
    weights: str | None
    """What training started from."""
    manifests: Sequence[str]
    """Where to look for the data: relative to the run, then absolute."""
    data_digest: str
    upstream_commit: str | None
    versions: dict[str, str]
    checksums: Checksums = field(default_factory=dict)
    """Of the files in `assets`."""

    @property
    def assets(self) -> Path:
        """What a backbone needs to build the model again: vocabulary and configuration files."""
        return self.folder / "assets"

    @property
    def work(self) -> Path:
        """Exported data and upstream's own output, deleted when training ends."""
        return self.folder / "work"

    @property
    def logs(self) -> Path:
        return self.folder / "logs"

    @property
    def checkpoints(self) -> Path:
        return self.folder / "checkpoints"

    def manifest(self) -> Path:
        if not self.manifests:
            raise UserError(f"{self.folder} is an exported model, and has no data; give a manifest with --data")
        for place in self.manifests:
            if (found := (self.folder / place).resolve()).is_file():
                return found
        raise UserError(f"the run's manifest is no longer at {self.manifests[-1]}; give its place with --data")

    def with_checksums(self) -> Self:
        """Of the assets as they are now."""
        return replace(self, checksums=checksums_of(self.assets, self.assets.rglob("*")))

    def save(self) -> None:
        record = {name: value for name, value in asdict(self).items() if name != "folder"}
        write_json(self.folder / RECORD, {"format": FORMAT, **record})

    @contextmanager
    def locked(self) -> Iterator[None]:
        # The wait is for the loader workers of a killed process, which can hold its lock for five seconds more.
        try:
            lock = filelock.FileLock(self.folder / ".lock").acquire(timeout=7)
        except filelock.Timeout:
            raise self._taken() from None
        with lock:
            if open_run(self.folder) != self:  # A run without a checkpoint can be replaced.
                raise self._taken()
            yield

    def _taken(self) -> UserError:
        return UserError(f"another process is training {self.folder}; wait for it, or use another --out")


def open_run(folder: Path) -> Run:
    if not is_run(folder):
        raise UserError(f"{folder} is not a run: it has no {RECORD}. `mams train --out` makes one")
    record = read_record(folder / RECORD, FORMAT)
    run = parse_record(Run, record | {"folder": folder.resolve(), "mams": None}, folder / RECORD)
    if not isinstance(method := record.get("mams", ""), dict | None):
        raise UserError(f"{folder / RECORD} is damaged: its `mams` is not an object")
    return run if method is None else replace(run, mams=MamsConfig().updated(**method))


def parse_record(kind: type[RecordT], values: dict[str, Any], path: Path) -> RecordT:
    try:
        return TypeAdapter(kind).validate_python(values)
    except ValidationError as error:
        first = error.errors()[0]
        raise UserError(f"{path} is damaged: {first['loc'][0]}: {first['msg'].lower()}") from None


def checksums_of(folder: Path, files: Iterable[Path]) -> Checksums:
    files = sorted(path for path in files if path.is_file())
    with ThreadPoolExecutor() as pool:  # A stopped job has seconds left, and gigabytes for each rank.
        return dict(zip((path.relative_to(folder).as_posix() for path in files), pool.map(sha256, files), strict=True))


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
