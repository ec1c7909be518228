"""Finding the file that an annotation means."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from functools import cached_property
from pathlib import Path

from mams_patches.data.fields import ANIMATION_SUFFIXES, COMMON_VIDEO_SUFFIXES, VIDEO_SUFFIXES, without_extension
from mams_patches.data.video.finding import FRAME_SUFFIXES, files_under, is_video
from mams_patches.errors import UserError
from mams_tools.prepare.entries import Entry


class FileIndex:
    """The files under a folder, by every ending of their path: `a/b/c.mp4` answers to `c`, `b/c` and `a/b/c`."""

    def __init__(self, folder: Path, paths: Iterable[Path]) -> None:
        self.folder = folder
        self._exact: dict[str, list[Path]] = defaultdict(list)
        self._loose: dict[str, list[Path]] = defaultdict(list)
        self.stems: set[str] = set()
        for path in paths:
            stem = without_extension(path.name)
            self.stems.add(stem)
            # Feature extractors name their output `clip.mp4.npy`, and converters `clip.avi.mp4`.
            bare, folders = without_extension(stem), path.parts[len(folder.parts) : -1]
            for name in _endings((*folders, bare if path.suffix.lower() == ".npy" else stem)):
                self._exact[name].append(path)
            for name in _endings((*folders, bare)):
                self._loose[_loosely(name)].append(path)

    @classmethod
    def under(cls, folder: Path, suffixes: Collection[str]) -> "FileIndex":
        if not folder.is_dir():
            raise UserError(f"{folder} is not a folder. Check the path, and unpack it first if it is an archive.")
        return cls(folder.absolute(), files_under(folder.absolute(), suffixes))

    def find(self, entry: Entry, *names: str) -> Path | None:
        for index, spell in ((self._exact, str), (self._loose, _loosely)):
            for name in names:
                if paths := index.get(spell(name)) or self._under_other_root(index, spell(name)):
                    return self._only(paths, name, entry)
        return None

    def _under_other_root(self, index: dict[str, list[Path]], name: str) -> list[Path]:
        """`C:/data/videos/a/b` is our `a/b`. But `cats/1` is not `dogs/1`, so all of our path must match."""
        for ending in _endings(tuple(name.split("/")))[1:]:
            depth = len(self.folder.parts) + ending.count("/") + 1
            if paths := [path for path in index.get(ending, ()) if len(path.parts) == depth]:
                return paths
        return []

    def _only(self, paths: list[Path], name: str, entry: Entry) -> Path:
        whole = [path for path in paths if len(path.parts) == len(self.folder.parts) + name.count("/") + 1]
        paths = whole or paths
        if len(paths) > 1:
            raise UserError(
                f"{entry.where}: {name} could be {paths[0]} or {paths[1]}. Move one away, or give its folder too."
            )
        return paths[0]


def _endings(parts: tuple[str, ...]) -> list[str]:
    return ["/".join(parts[first:]) for first in range(len(parts))]


def _loosely(name: str) -> str:
    """Spreadsheets drop the zeros in front of a number or group its digits, and macOS spells accents its own way.

    Case is kept, because YouTube ids and so file names can differ by case alone.
    """
    if re.fullmatch(r"\d{1,3}([,\s]\d{3})+", name):  # not with points: `7.100` is a common name for a clip
        name = re.sub(r"\D", "", name)
    return name.lstrip("0") or "0" if name.isdecimal() else unicodedata.normalize("NFC", name)


class VideoIndex:
    """`a.mp4` comes before the master `a.mxf`, the preview `a.webp` and the frames in `a/`, which may lie beside it."""

    def __init__(self, folder: Path) -> None:
        self._common = FileIndex.under(folder, COMMON_VIDEO_SUFFIXES)
        self.folder = self._common.folder

    @property
    def stems(self) -> set[str]:
        return self._common.stems or {stem for index in self._others for stem in index.stems}

    def find(self, entry: Entry, *names: str) -> Path | None:
        if path := self._common.find(entry, *names):
            return path
        found = (index.find(entry, *names) for index in self._others)
        return next((path for path in found if path and (path.is_dir() or is_video(path))), None)

    @cached_property
    def _others(self) -> list[FileIndex]:
        rare = VIDEO_SUFFIXES - COMMON_VIDEO_SUFFIXES
        files = files_under(self.folder, rare | FRAME_SUFFIXES | ANIMATION_SUFFIXES)
        pictures = Counter(path.parent for path in files if path.suffix.lower() in FRAME_SUFFIXES)
        return [
            FileIndex(self.folder, [path for path in files if path.suffix.lower() in rare]),
            FileIndex(self.folder, [path for path in files if path.suffix.lower() in ANIMATION_SUFFIXES]),
            FileIndex(self.folder, [path for path, count in pictures.items() if count > 1 and path != self.folder]),
        ]
