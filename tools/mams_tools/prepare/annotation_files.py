"""The files behind --annotations, whether given one by one, in a folder or in a zip."""

import lzma
import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from mams_patches.data.fields import (
    ANIMATION_SUFFIXES,
    MAX_ARCHIVE_MEMBERS,
    MAX_TEXT_BYTES,
    MIB,
    VIDEO_SUFFIXES,
    split_named,
)
from mams_patches.data.text_files import TextFile, read_bytes
from mams_patches.data.video.finding import PassedOver, files_under, is_hidden, name_videos_left_out
from mams_patches.errors import UserError

_SUFFIXES = {".csv", ".tsv", ".txt", ".json", ".jsonl", ".pickle", ".pkl"}
_SPREADSHEETS = {".xls", ".xlsx", ".ods", ".numbers"}
# What the published archives hold beside annotations.
_NOT_ANNOTATIONS = re.compile(
    r"readme.*|licen[cs]e.*|category\.txt|label_foodtype\.csv|.*feature.*\.(pickle|pkl)"
    r"|dataset_infos?\.json|\d+_stats\.json|charades_v1_\w*(classes|mapping)\.txt"
)


@dataclass(frozen=True)
class AnnotationFile:
    name: str
    data: bytes

    @property
    def is_pickle(self) -> bool:
        return self.name.lower().endswith((".pickle", ".pkl"))

    def text(self) -> TextFile:
        file = TextFile.decode(self.name, self.data)
        if not file.text or file.text.isspace():
            raise UserError(f"{self.name} is empty. Fetch it again, or leave it out.")
        return file


def split_in_name(name: str) -> str | None:
    """`test` for `MSRVTT_JSFUSION_test.csv`, `testset` or `TestData`; None if the stem names no split, or several."""
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", Path(name).stem).lower())
    splits = {split for word in words if (split := split_named(re.sub("(list|set|data)$", "", word)))}
    return splits.pop() if len(splits) == 1 else None


def read_annotation_files(paths: Sequence[Path], out: Path) -> Iterator[AnnotationFile]:
    seen, manifest = set(), out.resolve()
    for given in paths:
        if given.resolve() == manifest:
            raise UserError(f"--out would overwrite the annotations {given}. Choose another name for the manifest.")
        files = _files_in(given, manifest) if given.is_dir() else [given]
        for path in files:
            if path.resolve() in seen:
                continue
            seen.add(path.resolve())
            if path.suffix.lower() in _SPREADSHEETS:
                raise UserError(f"{path} is a spreadsheet. Save it as CSV.")
            if path.suffix.lower() in (".parquet", ".arrow"):
                raise UserError(f"{path} is a binary table. Save it as JSON Lines or CSV.")
            yield from (
                _members(path) if path.suffix.lower() == ".zip" else [AnnotationFile(str(path), read_bytes(path))]
            )


def _files_in(folder: Path, manifest: Path) -> list[Path]:
    passed = PassedOver()
    files = [path for path in files_under(folder, _SUFFIXES, passed) if _is_annotation(path.name) or _is_sidecar(path)]
    name_videos_left_out(passed.hidden_folders)
    if manifest in (path.resolve() for path in files):
        raise UserError(
            f"--out would overwrite {manifest}, which is among the annotations in {folder}. "
            "Write the manifest elsewhere, or name the annotation files one by one."
        )
    # A folder with both has the zips' contents unpacked beside them.
    return _some(files or files_under(folder, {".zip"}), folder)


def _members(path: Path) -> Iterator[AnnotationFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            if len(archive.infolist()) > MAX_ARCHIVE_MEMBERS:
                raise UserError(f"{path} holds more than {MAX_ARCHIVE_MEMBERS:,} files. Give the annotations alone.")
            members = [member for member in archive.infolist() if _is_annotation(PurePosixPath(member.filename).name)]
            if sum(member.file_size for member in members) > MAX_TEXT_BYTES:
                raise UserError(
                    f"{path} unpacks to more than the limit of {MAX_TEXT_BYTES // MIB} MiB. "
                    "Unpack it, and give the annotation files."
                )
            for member in sorted(_some(members, path), key=lambda member: member.filename):
                with archive.open(member) as file:
                    # With a length, no more is inflated than the header declares.
                    yield AnnotationFile(f"{path}/{member.filename}", file.read(member.file_size + 1))
    except (OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error, lzma.LZMAError) as error:
        cause = getattr(error, "strerror", None) or error
        raise UserError(f"cannot read the zip {path} ({cause}). Check the path, or fetch it again.") from None


def _is_annotation(name: str) -> bool:
    name = name.lower()
    return Path(name).suffix in _SUFFIXES and not is_hidden(name) and not _NOT_ANNOTATIONS.fullmatch(name)


def _is_sidecar(path: Path) -> bool:
    """`license_plate.txt` beside `license_plate.mp4`, or `.NET basics.txt` beside its video."""
    suffixes = [each for suffix in VIDEO_SUFFIXES | ANIMATION_SUFFIXES for each in (suffix, suffix.upper())]
    return path.suffix in (".txt", ".json") and any(path.with_suffix(suffix).exists() for suffix in suffixes)


def _some(found: list, place: Path) -> list:
    if not found:
        raise UserError(f"{place} holds no annotations. Their names must end in {', '.join(sorted(_SUFFIXES))}.")
    return found
