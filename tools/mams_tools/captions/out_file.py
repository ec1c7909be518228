"""`--out`: one file that grows by a caption at a time."""

import itertools
import logging
import os
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import filelock

from mams.results import Made
from mams_patches.data.manifest import Clip
from mams_patches.errors import UserError
from mams_tools.captions.destination import Destination, Progress, real_name
from mams_tools.captions.formats import FORMATS, Format, Row
from mams_tools.captions.journal import Damaged, Journal, Line, differences, lock_at, size_of, stamp, writing

log = logging.getLogger(__name__)
_KINDS = ("jsonl", "csv", "srt", "vtt")


def format_of(out: Path) -> Format:
    if (kind := out.suffix.lower().removeprefix(".")) not in _KINDS or out.is_dir():
        raise UserError(f"--out must name a file that ends in .{', .'.join(_KINDS)}, not {out}")
    return FORMATS[kind]


class OutFile(Destination):
    def __init__(self, path: Path, videos: Sequence[Clip], overwrite: bool, cleanup: ExitStack) -> None:
        super().__init__(videos, overwrite)
        self.format, self.path = format_of(path), Path(real_name(path))
        self._journal, self._size = Journal(self.path), 0
        if self.format.is_subtitles and len(videos) > 1:
            kind = path.suffix.lower()[1:]
            raise UserError(f"{path} can hold the subtitles of one video, not {len(videos)}; use --sidecar {kind}")
        if size_of(self.path) and not overwrite and not self._journal.beside().exists():
            raise self._not_ours()
        with writing(self.path):
            try:
                cleanup.enter_context(lock_at(self._journal.beside("lock")).acquire(timeout=0))
            except filelock.Timeout:
                raise UserError(f"another process is writing {path}; wait for it, or give each its own --out") from None
            if self.path.exists():
                self.path.open("ab").close()

    def resume(self, settings: Line) -> Progress:
        self.settings, self._stamp = settings, stamp(self.videos.values())
        try:
            return self._resumed() if size_of(self.path) else Progress()
        except Damaged:
            if self.overwrite:
                return Progress()
            raise

    def _resumed(self) -> Progress:
        lines = self._journal.lines()
        header = next(lines, None)
        # To start again would only give the same captions, so an interrupted --overwrite goes on too.
        if self.overwrite and (not header or differences(self.settings, header) or header["videos"] != self._stamp):
            return Progress()
        if header is None:
            raise self._not_ours()
        self._journal.require(self.settings, header)
        ids, progress, sizes = {self._key(name): name for name in self.videos}, Progress(), {}
        missing = bytearray()
        with self.path.open("rb") as file:
            for line in self._journal.lines():
                if not (expected := line["text"].encode()).startswith(found := file.read(len(expected))):
                    raise self._edited()
                missing += expected[len(found) :]
                if (name := ids.get(line.get("video", ""))) is None:
                    if self.overwrite and "video" in line:  # The videos have been moved.
                        return Progress()
                    if self.format.is_subtitles and "video" in line:
                        raise Damaged(f"{self.path} holds the subtitles of {line['video']}; give another --out")
                elif line["last"]:
                    progress.done.add(name)
                    progress.reached.pop(name, None)
                else:
                    progress.reached[name], sizes[name] = line["end"], line["bytes"]
            if file.read(1):
                raise self._edited()
            size = file.tell()
        for name in (name for name in progress.reached if size_of(self.videos[name]) not in (None, sizes[name])):
            changed = f"{name} has changed since {self.path} got its first segments"
            if self.format.is_subtitles:
                raise Damaged(f"{changed}; start again with --overwrite")
            log.warning("warning: %s, so it is captioned again", changed)
            self._forget(self._key(name))
            return self._resumed() if self._journal.entries else Progress()
        self._size = size
        self._append(bytes(missing))
        return progress

    def _forget(self, key: str) -> None:
        """The file is cut first, to what both the old journal and the new begin with."""
        before = itertools.takewhile(lambda line: line.get("video") != key, self._journal.lines())
        shared = sum(len(line["text"].encode()) for line in before)
        with writing(self.path):
            # An empty file would start everything again, and every row of JSON begins alike.
            os.truncate(self.path, min(max(shared, 1), self.path.stat().st_size))
            self._journal.drop(key)

    def write(self, row: Row, made: Made) -> None:
        with writing(self.path):
            if not self._size:  # Only now, so that a model that cannot be loaded costs no file.
                self.path.write_bytes(b"")
                self._journal.begin(self.settings, self._stamp, self.format.heading)
                self._append(self.format.heading.encode())
            elif size_of(self.path) != self._size:
                raise self._edited()
            text = self.format.text(row, made, self._journal.entries + 1)
            self._journal.add(self.entry(made, self._key(made.name), text))
            self._append(text.encode())

    def _append(self, data: bytes) -> None:
        with writing(self.path), self.path.open("ab") as file:
            self._size += file.write(data)

    def _key(self, name: str) -> str:
        """It holds from any working folder, and when the videos are moved with the file."""
        return os.path.relpath(real_name(self.videos[name]), self.path.parent)

    def _not_ours(self) -> UserError:
        return UserError(f"{self.path} exists, and mams has no record of it; give another --out, or add --overwrite")

    def _edited(self) -> UserError:
        return Damaged(f"{self.path} has been edited since mams wrote it; give another --out, or add --overwrite")
