"""Finding the video that an annotation means: a file, an animation or a folder of frames."""

from collections import Counter
from functools import cached_property
from pathlib import Path

from mams_patches.data.fields import ANIMATION_SUFFIXES, COMMON_VIDEO_SUFFIXES, VIDEO_SUFFIXES
from mams_patches.data.video.finding import files_under
from mams_patches.data.video.images import FRAME_SUFFIXES, is_video
from mams_tools.prepare.entries import Entry
from mams_tools.prepare.file_index import FileIndex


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
