"""Telling which pictures are a video: an animated one, or a folder of frames. Nothing is decoded."""

import os
import re
from collections import Counter
from pathlib import Path

from mams_patches.data.fields import VIDEO_SUFFIXES
from mams_patches.data.video.container import BadVideo

ANIMATION_SUFFIXES = frozenset({".apng", ".avif", ".avifs", ".png", ".webp"})
FRAME_SUFFIXES = frozenset({".avif", ".bmp", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"})
_NUMBER = re.compile(r"(\d+)")


def is_video(path: Path) -> bool:
    """Whether a search should take this file or folder for one video."""
    return is_frame_folder(path) if path.is_dir() else _is_video_file(path)


def is_animation(path: Path) -> bool:
    """Whether the file's header is that of an animated WebP, AVIF or PNG."""
    try:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            head = file.read(64)
            if head.startswith(b"\x89PNG"):
                file.seek(8)
                while len(chunk := file.read(8)) == 8 and chunk[4:] not in (b"acTL", b"IDAT"):
                    file.seek(int.from_bytes(chunk[:4]) + 4, os.SEEK_CUR)
                return chunk[4:] == b"acTL"
    except OSError:
        return False
    if head[8:16] == b"WEBPVP8X":
        return bool(int.from_bytes(head[20:21]) & 2)
    return head[4:8] == b"ftyp" and b"avis" in head[8 : int.from_bytes(head[:4])]


def is_frame_folder(folder: Path) -> bool:
    """Whether it holds a series of numbered stills and no video, and is not mainly a home for other folders."""
    try:
        frames = frame_files(folder)
    except BadVideo:
        return False
    if len(frames) < 2 or not all(_NUMBER.search(frame.stem) for frame in frames):
        return False
    below = 0
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        if parent != str(folder):
            suffixes = [Path(name).suffix.lower() for name in names if not name.startswith(".")]
            below += sum(suffix in FRAME_SUFFIXES for suffix in suffixes)
            if below > len(frames) or not VIDEO_SUFFIXES.isdisjoint(suffixes):
                return False
    return True


def frame_files(folder: Path) -> list[Path]:
    """The folder's frames, with 2 before 10. A picture named unlike the series, such as a cover, is left out."""
    try:
        with os.scandir(folder) as entries:
            files = [folder / each.name for each in entries if not each.name.startswith(".") and not each.is_dir()]
    except OSError as error:
        raise BadVideo(folder, f"cannot be opened ({error.strerror})", "Check the path.") from None
    files.sort(key=_natural_order)
    frames = [file for file in files if file.suffix.lower() in FRAME_SUFFIXES]
    series = Counter(_series(frame) for frame in frames)
    in_series = [frame for frame in frames if series[_series(frame)] > 1]
    frames = in_series if 2 * len(in_series) >= len(frames) else frames
    first_of_kind = {frame.suffix: frame for frame in reversed(frames)}.values()
    videos = [file for file in files if file.suffix.lower() in VIDEO_SUFFIXES] + list(
        filter(is_animation, first_of_kind)
    )
    if videos:
        cure = "Name one video, or give frames a folder of their own."
        raise BadVideo(folder, f"holds videos, such as {videos[0].name}", cure)
    if not frames:
        raise BadVideo(folder, "is a folder without frames", "Give a video file or a folder of pictures.")
    return frames


def _is_video_file(path: Path) -> bool:
    suffix = path.suffix.lower()
    return suffix in VIDEO_SUFFIXES or (suffix in ANIMATION_SUFFIXES and is_animation(path))


def _series(frame: Path) -> str:
    return _NUMBER.split(frame.stem.casefold())[0]


def _natural_order(file: Path) -> tuple[list[str | int], str]:
    parts = _NUMBER.split(file.stem.casefold())
    return [int(part) if place % 2 else part for place, part in enumerate(parts)], file.name
