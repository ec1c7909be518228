"""`--sidecar`: a file beside each video. It appears whole, once the video's last segment is in its journal."""

import logging
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from mams.results import Made
from mams_patches.data.manifest import Clip
from mams_patches.data.video.finding import without_suffix
from mams_patches.errors import UserError
from mams_tools.captions.destination import Destination, Progress, path_of, real_name
from mams_tools.captions.formats import FORMATS, Row
from mams_tools.captions.journal import Damaged, Journal, Line, differences, lock_at, size_of, stamp, writing

log = logging.getLogger(__name__)


def check_unshared(videos: Iterable[Clip], kind: str) -> None:
    owners: dict[str, str] = {}
    for clip in videos:
        sidecar = _sidecar_of(path_of(clip), kind)
        if (owner := owners.setdefault(real_name(sidecar), clip.id)) != clip.id:
            raise _shared(owner, clip.id, sidecar)


class Sidecars(Destination):
    def __init__(self, kind: str, videos: Sequence[Clip], overwrite: bool) -> None:
        super().__init__(videos, overwrite)
        self.format, self._kind = FORMATS[kind], kind
        self._open: dict[str, Journal] = {}  # those of half captioned videos
        self._seen: dict[str, int | None] = {}  # each journal's size, by which another process's writing shows
        for sidecar in map(self._sidecar, self.videos):
            if sidecar.is_dir():
                raise UserError(f"{sidecar} is a folder, so it cannot hold a caption; rename it, or use --out")
            if (overwrite or not sidecar.exists()) and not os.access(sidecar.parent, os.W_OK):
                raise UserError(f"cannot write into {sidecar.parent}; change its permissions, or use --out")

    def resume(self, settings: Line) -> Progress:
        self.settings, progress = settings, Progress()
        # Under a budget, each video's caption depends on all the others.
        self._all = stamp(self.videos.values()) if settings.get("budget") else ""
        for name in self.videos:
            journal = Journal(self._sidecar(name))
            self._seen[name] = size_of(journal.beside())
            try:
                lines = list(journal.lines())
            except Damaged:
                lines = []  # A sidecar that exists is kept all the same.
            self._resume_one(name, journal, lines, progress)
        return progress

    def _resume_one(self, name: str, journal: Journal, lines: list[Line], progress: Progress) -> None:
        video, is_kept = self.videos[name], journal.target.exists() and not self.overwrite
        if len(lines) < 2:
            if is_kept:
                progress.done.add(name)
                progress.foreign.add(name)
            return
        header, latest = lines[0], lines[-1]
        if not self.overwrite and latest["video"] != video.name and video.with_name(latest["video"]).exists():
            raise _shared(latest["video"], name, journal.target)
        is_whole = latest["last"] and journal.target.exists() and journal.target.read_bytes() == _content(lines)
        if not self.overwrite and (is_whole or not (is_kept or latest["last"])):
            journal.require(self.settings, header)
        own, _, everything = header["videos"].partition("/")  # `--out` may have written it.
        # To start again would only give the same captions, so an interrupted --overwrite goes on too.
        is_current = not differences(self.settings, header) and own == stamp([video])
        if is_kept:
            progress.done.add(name)
        elif not is_current or (self.overwrite and everything != self._all):
            return
        elif latest["last"]:
            progress.done.add(name)
            if not is_whole:
                with writing(journal.target), lock_at(_lock_of(journal)):
                    self._publish(journal)
        else:
            progress.reached[name], self._open[name] = latest["end"], journal

    def write(self, row: Row, made: Made) -> None:
        video = self.videos[made.name]
        journal = self._open.pop(made.name, None) or Journal(self._sidecar(made.name))
        with writing(journal.target), lock_at(_lock_of(journal)):
            if size_of(journal.beside()) != self._seen[made.name]:
                raise UserError(f"another process is captioning {made.name}; wait for it, or split them with --shard")
            if not journal.size:
                journal.begin(self.settings, f"{stamp([video])}/{self._all}", self.format.heading)
            journal.add(self.entry(made, video.name, self.format.text(row, made, journal.entries + 1)))
            self._seen[made.name] = journal.size
            if made.progress < 1:
                self._open[made.name] = journal
            else:
                self._publish(journal)

    def _publish(self, journal: Journal) -> None:
        if journal.target.exists() and not self.overwrite:
            log.warning("warning: %s appeared while its video was captioned, and is kept", journal.target)
            return
        # Not `atomic_path`, whose file a kill would leave among the videos.
        with (partial := _lock_of(journal).with_name("partial")).open("wb") as file:
            file.write(_content(journal.lines()))
            file.flush()
            os.fsync(file.fileno())
        partial.replace(journal.target)

    def _sidecar(self, name: str) -> Path:
        return _sidecar_of(self.videos[name], self._kind)


def _sidecar_of(video: Path, kind: str) -> Path:
    return Path(f"{without_suffix(video)}.{kind}")


def _lock_of(journal: Journal) -> Path:
    """One for a folder, which is held only while a caption is written."""
    return journal.beside().with_name("lock")


def _content(lines: Iterable[Line]) -> bytes:
    return "".join(line["text"] for line in lines).encode()


def _shared(first: str, second: str, sidecar: Path) -> UserError:
    return UserError(f"{first} and {second} would share {sidecar.name}; rename one of them, or use --out")
