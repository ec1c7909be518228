"""The record that a patched checkout keeps, from which any later release can take the patches out."""

from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict, PositiveInt, ValidationError

from mams_patches.errors import UserError
from mams_patches.series.patchfile import Patch, is_plain_path

RECORD = ".mams-patches.json"
FORMAT = 1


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
