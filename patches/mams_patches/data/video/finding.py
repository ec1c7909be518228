"""Finding the videos in folders: files, animated pictures and folders of frames. Nothing is decoded."""

import logging
import os
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, filterfalse
from pathlib import Path

from mams_patches.data.fields import ANIMATION_SUFFIXES, VIDEO_SUFFIXES, some_of
from mams_patches.data.video.container import BadVideo
from mams_patches.errors import UserError

log = logging.getLogger(__name__)
SIDECAR_SUFFIXES = (".txt", ".srt", ".vtt")

FRAME_SUFFIXES = frozenset({".avif", ".bmp", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"})
# What systems and tools keep for themselves, such as the `._clip.mp4` that macOS writes beside `clip.mp4`.
_SYSTEM_NAME = re.compile(r"\._.*|\.(git|mams)|\..*\.partial", re.DOTALL)
_NUMBER = re.compile(r"(\d+)")


@dataclass
class PassedOver:
    """What the folders hold beside videos and their sidecars."""

    unknown_types: Counter[str] = field(default_factory=Counter)
    """How many files have each extension."""
    unreadable: dict[Path, str] = field(default_factory=dict)
    """A sentence on each folder that could not be listed."""
    hidden_folders: list[Path] = field(default_factory=list)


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


def files_under(folder: Path, suffixes: Collection[str], passed: PassedOver | None = None) -> list[Path]:
    """With hidden files, which an annotation may name, but without what lies in hidden folders."""
    listings = _listings(folder, passed or PassedOver())
    return [file for files in listings for file in files if file.suffix.lower() in suffixes]


def is_hidden(name: str) -> bool:
    """`...and then it rained.mp4` is a title."""
    return name.startswith(".") and not name.startswith("..")


def name_videos_left_out(paths: Iterable[Path]) -> None:
    """Warns of those that are videos, or folders with some."""
    if names := [str(path) for path in paths if _holds_video(path)]:
        log.warning(
            "warning: videos that are hidden, or in a folder of frames, are passed over unless you name them: %s",
            some_of(names),
        )


def without_suffix(video: Path) -> Path:
    """What a sidecar is named after. A dot in a folder's name starts no extension."""
    return video if video.is_dir() else video.with_suffix("")


def _videos_under(folder: Path, passed: PassedOver) -> list[Path]:
    videos: list[Path] = []
    frame_folders: set[Path] = set()
    left_out: list[Path] = []
    listings, earlier = [], len(passed.hidden_folders)
    for listed in _listings(folder, passed):
        left_out += [file for file in listed if is_hidden(file.name)]
        if not (files := [file for file in listed if not is_hidden(file.name)]):
            continue
        listings.append(files)
        if not frame_folders.isdisjoint(files[0].parents):
            left_out += files
        elif frames := set(_numbered_frames(files[0].parent)):
            frame_folders.add(files[0].parent)
            left_out += [file for file in files if file not in frames]
        else:
            videos += _videos_among(files)
    name_videos_left_out([*left_out, *passed.hidden_folders[earlier:]])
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


def _holds_video(path: Path) -> bool:
    below = (Path(parent, name) for parent, _, names in os.walk(path) for name in names)
    return is_video(path) or any(_is_video_file(file) and not _SYSTEM_NAME.fullmatch(file.name) for file in below)


def _listings(folder: Path, passed: PassedOver) -> Iterator[list[Path]]:
    """Each folder's files. Follows links, and leaves out hidden folders and the system's own files."""

    def note(error: OSError) -> None:
        sentence = f"The folder {error.filename} cannot be read ({error.strerror}). Check its permissions."
        passed.unreadable[Path(error.filename)] = sentence
        log.warning("warning: %s", sentence)

    def own(names: list[str]) -> list[str]:
        return sorted(filterfalse(_SYSTEM_NAME.fullmatch, names))

    visited = set()
    for parent, folders, names in os.walk(folder, onerror=note, followlinks=True):
        if (real := os.path.realpath(parent)) in visited:
            folders.clear()
            continue
        visited.add(real)
        passed.hidden_folders += [Path(parent, name) for name in own(folders) if is_hidden(name)]
        folders[:] = filterfalse(is_hidden, own(folders))
        yield [Path(parent, name) for name in own(names)]


def _videos_among(files: Sequence[Path]) -> list[Path]:
    """`a.webp` beside `a.mp4` is its preview."""
    stems = {file.stem for file in files if file.suffix.lower() in VIDEO_SUFFIXES}
    return [
        file for file in files if file.suffix.lower() in VIDEO_SUFFIXES or (file.stem not in stems and is_video(file))
    ]


def is_video(path: Path) -> bool:
    """Whether a search should take this file or folder for one video."""
    return is_frame_folder(path) if os.path.isdir(path) else _is_video_file(path)  # noqa: PTH112 - It never raises.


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
    return bool(_numbered_frames(folder))


def _numbered_frames(folder: Path) -> list[Path]:
    """Empty unless it is a folder of frames."""
    try:
        frames = frame_files(folder)
    except BadVideo:
        return []
    if len(frames) < 2 or not all(_NUMBER.search(frame.stem) for frame in frames):
        return []
    below = 0
    for parent, folders, names in os.walk(folder):
        folders[:] = filterfalse(is_hidden, folders)
        if parent != str(folder):
            suffixes = [Path(name).suffix.lower() for name in names if not is_hidden(name)]
            below += sum(suffix in FRAME_SUFFIXES for suffix in suffixes)
            if below > len(frames) or not VIDEO_SUFFIXES.isdisjoint(suffixes):
                return []
    return frames


def frame_files(folder: Path) -> list[Path]:
    """The folder's frames, with 2 before 10. A picture named unlike the series, such as a cover, is left out."""
    try:
        with os.scandir(folder) as entries:
            files = [folder / each.name for each in entries if not is_hidden(each.name) and not each.is_dir()]
    except OSError as error:
        raise BadVideo(folder, f"cannot be opened ({error.strerror})", "Check the path.") from None
    files.sort(key=_natural_order)
    frames = [file for file in files if file.suffix.lower() in FRAME_SUFFIXES]
    series = Counter(_series(frame) for frame in frames)
    in_series = [frame for frame in frames if series[_series(frame)] > 1]
    frames = in_series if 2 * len(in_series) >= len(frames) else frames
    videos = chain((file for file in files if file.suffix.lower() in VIDEO_SUFFIXES), filter(_is_video_file, frames))
    if video := next(videos, None):
        cure = "Name one video, or give frames a folder of their own."
        raise BadVideo(folder, f"holds videos, such as {video.name}", cure)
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
