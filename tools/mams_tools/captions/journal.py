"""The record of how a file of captions was made, and of all that it should hold.

A caption goes into the journal before it goes into the file. So whatever a crash leaves of the file is a beginning of
what the journal holds, and a file that differs in any other way has been edited.
"""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock

from mams_patches.data.fields import quoted
from mams_patches.data.video.finding import FRAME_SUFFIXES
from mams_patches.errors import UserError
from mams_patches.files import write_text

FORMAT = 1
FOLDER = ".mams"
_LONGEST_NAME = 240  # bytes, which leaves room for an extension
_HEADER_KEYS, _ENTRY_KEYS = {"format", "settings", "videos", "text"}, {"video", "bytes", "end", "last", "text"}
Line = dict[str, Any]


class Damaged(UserError):
    """A journal that no crash can have left."""


class Journal:
    """JSON Lines: a header, and then an entry for each caption. The `text` of each is its part of the file."""

    __slots__ = ("entries", "size", "target")

    def __init__(self, target: Path) -> None:
        self.target = target
        self.size = self.entries = 0
        """The bytes of its whole lines, and the captions in them."""

    def beside(self, extension: str = "journal") -> Path:
        name = os.fsencode(self.target.name)
        stem = self.target.name if len(name) <= _LONGEST_NAME else hashlib.sha256(name).hexdigest()
        return self.target.parent / FOLDER / f"{stem}.{extension}"

    def lines(self) -> Iterator[Line]:
        """Without a last line that was cut short."""
        self.size = self.entries = 0
        if not self.beside().exists():
            return
        with self.beside().open("rb") as file:
            for number, line in enumerate(line for line in file if line.endswith(b"\n")):
                self.size, self.entries = self.size + len(line), number
                yield self._parse(line, _ENTRY_KEYS if number else _HEADER_KEYS)

    def _parse(self, line: bytes, keys: set[str]) -> Line:
        try:
            record = dict(json.loads(line))
            if record.get("format", FORMAT) > FORMAT:
                raise UserError(f"a newer release wrote {self.target}; upgrade mams")
            return {key: record[key] for key in keys}
        except (ValueError, TypeError, KeyError):
            raise Damaged(f"{self.beside()} is damaged; --overwrite starts {self.target.name} again") from None

    def begin(self, settings: Line, videos: str, text: str) -> None:
        self.size = 0
        self.add({"format": FORMAT, "settings": settings, "videos": videos, "text": text})
        self.entries = 0

    def add(self, line: Line) -> None:
        with self.beside().open("ab") as file:
            file.truncate(self.size)
            written = file.write(json.dumps(line).encode() + b"\n")
            file.flush()
            os.fsync(file.fileno())
        self.size, self.entries = self.size + written, self.entries + 1

    def drop(self, video: str) -> None:
        kept = [line for line in self.lines() if line.get("video") != video]
        write_text(self.beside(), "".join(json.dumps(line) + "\n" for line in kept))
        self.size, self.entries = self.beside().stat().st_size, len(kept) - 1

    def require(self, settings: Line, header: Line) -> None:
        for name in differences(settings, header):
            was = header["settings"].get(name)
            how = f"with --{name} {quoted(was)}" if was is not None else f"without --{name}"
            raise UserError(
                f"{self.target} was captioned {'by another model' if name == 'model' else how}; "
                "go on with the same model and options, or replace its captions with --overwrite"
            )


def differences(settings: Line, header: Line) -> list[str]:
    return [name for name in settings | header["settings"] if settings.get(name) != header["settings"].get(name)]


def size_of(video: Path) -> int | None:
    if os.path.isdir(video):  # noqa: PTH112
        return sum(size_of(frame) or 0 for frame in _files_of(video))
    return video.stat().st_size if os.path.exists(video) else None  # noqa: PTH110 - It is False where Path's raises.


def stamp(videos: Iterable[Path]) -> str:
    """It changes when a video does, or when there is one more or less."""
    digest = hashlib.sha256()
    for file in (file for video in videos for file in _files_of(video)):
        size = size_of(file)
        digest.update(ascii((file.name, size, size and file.stat().st_mtime_ns)).encode())
    return digest.hexdigest()[:16]


def _files_of(video: Path) -> list[Path]:
    """A folder's own size and time do not change when a frame is replaced."""
    if not os.path.isdir(video):  # noqa: PTH112
        return [video]
    return sorted(file for file in video.iterdir() if file.suffix.lower() in FRAME_SUFFIXES)


def lock_at(path: Path) -> filelock.BaseFileLock:
    path.parent.mkdir(parents=True, exist_ok=True)
    return filelock.FileLock(path)


@contextmanager
def writing(target: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(
            f"cannot write {target}: {error.strerror}. Mend that, and the same command goes on where it stopped"
        ) from None
