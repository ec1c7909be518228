"""The run folder. docs/formats.md describes it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

import filelock

from mams_core import MamsConfig
from mams_patches.errors import UserError
from mams_patches.files import read_record, write_json

FORMAT = 1
RECORD = "run.json"
EXPORTED = "mams"
"""The `model_type` in the config.json of a run that `mams export` wrote."""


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

    def save(self) -> None:
        record = {name: value for name, value in asdict(self).items() if name != "folder"}
        write_json(self.folder / RECORD, {"format": FORMAT, **record})

    @contextmanager
    def locked(self) -> Iterator[None]:
        # The wait is for the loader workers of a killed process, which can hold its lock for five seconds more.
        try:
            lock = filelock.FileLock(self.folder / ".lock").acquire(timeout=7)
        except filelock.Timeout:
            raise UserError(f"another process is training {self.folder}; wait for it, or use another --out") from None
        with lock:
            yield


def is_run(folder: Path) -> bool:
    return (folder / RECORD).is_file()


def open_run(folder: Path) -> Run:
    if not is_run(folder):
        raise UserError(f"{folder} is not a run: it has no {RECORD}. `mams train --out` makes one")
    record = read_record(folder / RECORD, FORMAT)
    try:
        values = {field.name: record[field.name] for field in fields(Run) if field.name != "folder"}
    except KeyError as error:
        raise UserError(f"{folder / RECORD} is damaged: it has no {error}") from None
    values["mams"] = None if record["mams"] is None else MamsConfig().updated(**record["mams"])
    return Run(folder=folder.resolve(), **values)
