"""Finding the videos in folders."""

import logging
import os
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from mams_patches.data.fields import VIDEO_SUFFIXES, some_of
from mams_patches.data.video.images import is_frame_folder, is_video
from mams_patches.errors import UserError

log = logging.getLogger(__name__)
SIDECAR_SUFFIXES = (".txt", ".srt", ".vtt")


@dataclass
class PassedOver:
    """What the folders hold beside videos and their sidecars."""

    unknown_types: Counter[str] = field(default_factory=Counter)
    """How many files have each extension."""
    unreadable: dict[Path, str] = field(default_factory=dict)
    """A sentence on each folder that could not be listed."""


def find_videos(paths: Sequence[Path], passed: PassedOver | None = None) -> list[Path]:
    """Files and folders of frames as given, and the videos under other folders. The rest is added to `passed`."""
    found: list[Path] = []
    passed = passed or PassedOver()
    for path in paths:
        if not path.exists():
            raise UserError(f"{path} does not exist. Give a video file or a folder of videos.")
        videos = _videos_under(path, passed) if path.is_dir() else [path]
        if not videos:
            cure = f"Give numbered frames, animated pictures, or files that end in {', '.join(sorted(VIDEO_SUFFIXES))}."
            raise UserError(passed.unreadable.get(path, f"{path} holds no videos. {cure}"))
        found += videos
    return list(dict.fromkeys(found))


def files_under(folder: Path, suffixes: Collection[str]) -> list[Path]:
    return [file for files in _listings(folder, PassedOver()) for file in files if file.suffix.lower() in suffixes]


def without_suffix(video: Path) -> Path:
    """What a sidecar is named after. A dot in a folder's name starts no extension."""
    return video if video.is_dir() else video.with_suffix("")


def _videos_under(folder: Path, passed: PassedOver) -> list[Path]:
    if is_frame_folder(folder):
        return [folder]
    videos: list[Path] = []
    frame_folders: set[Path] = set()
    listings = [files for files in _listings(folder, passed) if files]
    for files in listings:
        if not frame_folders.isdisjoint(files[0].parents):
            continue
        if is_frame_folder(files[0].parent):
            frame_folders.add(files[0].parent)
        else:
            videos += _videos_among(files)
    # Beside video files, numbered pictures are more often their thumbnails or frames, or photos.
    if frame_folders and any(video.suffix.lower() in VIDEO_SUFFIXES for video in videos):
        names = some_of(sorted(map(str, frame_folders)))
        log.warning("warning: folders of pictures among video files are passed over unless you name them: %s", names)
        frame_folders = set()
    taken = {*videos, *frame_folders}
    stems = set(map(without_suffix, taken))
    for file in (file for files in listings if frame_folders.isdisjoint(files[0].parents) for file in files):
        if file not in taken and not (file.suffix.lower() in SIDECAR_SUFFIXES and file.with_suffix("") in stems):
            passed.unknown_types[file.suffix.lower()] += 1
    return [*videos, *sorted(frame_folders)]


def _videos_among(files: Sequence[Path]) -> list[Path]:
    """`a.webp` beside `a.mp4` is its preview."""
    stems = {file.stem for file in files if file.suffix.lower() in VIDEO_SUFFIXES}
    return [
        file for file in files if file.suffix.lower() in VIDEO_SUFFIXES or (file.stem not in stems and is_video(file))
    ]


def _listings(folder: Path, passed: PassedOver) -> Iterator[list[Path]]:
    """Each folder's files. Follows links, and leaves out hidden names, such as the `._clip.mp4` that macOS writes."""

    def note(error: OSError) -> None:
        sentence = f"The folder {error.filename} cannot be read ({error.strerror}). Check its permissions."
        passed.unreadable[Path(error.filename)] = sentence
        log.warning("warning: %s", sentence)

    visited = set()
    for parent, folders, names in os.walk(folder, onerror=note, followlinks=True):
        if (real := os.path.realpath(parent)) in visited:
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        yield [Path(parent, name) for name in sorted(names) if not name.startswith(".")]
