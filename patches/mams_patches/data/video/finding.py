"""Finding the videos in folders."""

import logging
import os
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from mams_patches.data.fields import VIDEO_SUFFIXES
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
    """Files as they are given and the videos under each folder, sorted, each once. The rest is added to `passed`."""
    found: list[Path] = []
    passed = passed or PassedOver()
    for path in paths:
        if not path.exists():
            raise UserError(f"{path} does not exist. Give a video file or a folder of videos.")
        videos = list(_videos_under(path, passed)) if path.is_dir() else [path]
        if not videos:
            endings = f"Their names must end in {', '.join(sorted(VIDEO_SUFFIXES))}."
            raise UserError(passed.unreadable.get(path, f"{path} holds no videos. {endings}"))
        found += videos
    return list(dict.fromkeys(found))


def files_under(folder: Path, suffixes: Collection[str]) -> list[Path]:
    return [file for files in _listings(folder, PassedOver()) for file in files if file.suffix.lower() in suffixes]


def _videos_under(folder: Path, passed: PassedOver) -> Iterator[Path]:
    for files in _listings(folder, passed):
        stems = {file.stem for file in files if file.suffix.lower() in VIDEO_SUFFIXES}
        for file in files:
            if (suffix := file.suffix.lower()) in VIDEO_SUFFIXES:
                yield file
            elif not (suffix in SIDECAR_SUFFIXES and file.stem in stems):
                passed.unknown_types[suffix] += 1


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
