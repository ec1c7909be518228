"""Finding the videos in folders."""

import os
from collections.abc import Collection, Sequence
from pathlib import Path

from mams_patches.data.fields import VIDEO_SUFFIXES
from mams_patches.errors import UserError


def find_videos(paths: Sequence[Path]) -> list[Path]:
    """Files as they are given and the videos under each folder, sorted, each once."""
    found: list[Path] = []
    for path in paths:
        if not path.exists():
            raise UserError(f"{path} does not exist. Give a video file or a folder of videos.")
        videos = files_under(path, VIDEO_SUFFIXES) if path.is_dir() else [path]
        if not videos:
            raise UserError(f"{path} holds no videos. Their names must end in {', '.join(sorted(VIDEO_SUFFIXES))}.")
        found += videos
    return list(dict.fromkeys(found))


def files_under(folder: Path, suffixes: Collection[str]) -> list[Path]:
    """Follows links, and leaves out hidden names, such as the `._clip.mp4` that macOS puts beside a file."""
    found, visited = [], set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        if (real := os.path.realpath(parent)) in visited:
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        files = (Path(parent, name) for name in sorted(names) if not name.startswith("."))
        found += [file for file in files if file.suffix.lower() in suffixes]
    return found
