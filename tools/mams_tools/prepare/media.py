"""Giving each clip its video or its features."""

import hashlib
import logging
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from tqdm import tqdm

from mams_patches.data.fields import without_extension
from mams_patches.data.frame_cache import check_videos, content_key, for_each_video, video_of
from mams_patches.data.manifest import Clip, checked_features, load_feature_file
from mams_patches.errors import UserError
from mams_patches.files import atomic_path
from mams_tools.prepare.entries import Entry, Splits
from mams_tools.prepare.file_index import FileIndex
from mams_tools.prepare.safe_pickle import load_pickle

log = logging.getLogger(__name__)


@dataclass
class Matched:
    clips: list[Clip] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)  # video names
    bad: list[str] = field(default_factory=list)  # clip ids

    def drop(self, bad: list[Clip]) -> None:
        ids = {clip.id for clip in bad}
        self.bad += [clip.id for clip in bad]
        self.clips = [clip for clip in self.clips if clip.id not in ids]


def clip_of(entry: Entry) -> Clip:
    captions = tuple(entry.captions)
    return Clip(entry.id, entry.split, captions, start=entry.start, end=entry.end, transcript=entry.transcript)


def match_videos(entries: list[Entry], videos: FileIndex, workers: int, skip_bad: bool) -> Matched:
    matched, splits = Matched(), Splits()
    for entry in entries:
        if path := videos.find(entry, entry.video, *entry.aliases):
            splits.put(str(path.resolve()), entry.split, entry.where)  # two names can lead to one file
            matched.clips.append(replace(clip_of(entry), video=path))
        else:
            matched.missing.append(entry.video)
    matched.drop(check_videos(matched.clips, workers, skip_bad))
    return matched


def extract_features(matched: Matched, model_name: str, folder: Path, skip_bad: bool) -> None:
    """Clips that an earlier run has done are not done again."""
    from mams_patches.models.features import FeatureExtractor

    if Path(model_name).is_dir():
        model_name = str(Path(model_name).resolve())  # `mams caption` may run from another folder
    extractor, paths = FeatureExtractor(model_name), {}
    version = sorted((file.name, file.stat().st_mtime_ns) for file in Path(model_name).glob("*"))

    def extract(clip: Clip) -> None:
        paths[clip.id] = path = _feature_path(folder, clip.id, content_key(clip, model_name, version))
        if not path.exists():
            _save(path, extractor.extract(video_of(clip), clip.start, clip.end))

    matched.drop(for_each_video(extract, matched.clips, 1, skip_bad, "Extracting"))
    matched.clips = [replace(clip, features=paths[clip.id], feature_model=model_name) for clip in matched.clips]


def match_features(entries: list[Entry], source: Path, folder: Path, skip_bad: bool) -> Matched:
    """Whole .npy files stay where they are. Segments and pickled arrays are written to `folder`, a file a clip."""
    find = _finder_in_folder(source) if source.is_dir() else _finder_in_pickle(source)
    matched, widths = Matched(), {}
    for entry in tqdm(entries, desc="Features", unit="clip", disable=None, leave=False):
        if (found := find(entry)) is None:
            matched.missing.append(entry.video)
            continue
        try:
            rows = found.rows(entry)
        except UserError as error:
            if not skip_bad:
                raise UserError(f"{error} Or pass --skip-bad to leave it out.") from None
            log.warning("Skipping %s: %s", entry.id, error)
            matched.bad.append(entry.id)
            continue
        widths[rows.shape[1]] = found.name
        if len(widths) > 1:
            clash = " but ".join(f"{name} is {width} wide" for width, name in widths.items())
            raise UserError(f"{clash}. Extract all features with one model.")
        path = found.stored if isinstance(found.stored, Path) and not found.needs_cutting else None
        if path is None:
            path = _feature_path(folder, entry.id, hashlib.sha256(repr(rows.shape).encode() + rows.data).hexdigest())
            _save(path, rows)
        matched.clips.append(replace(clip_of(entry), features=path))
    return matched


@dataclass(frozen=True)
class _Found:
    name: str
    stored: Path | object  # a .npy file, or what the pickle holds
    needs_cutting: bool

    def rows(self, entry: Entry) -> np.ndarray:
        stored = self.stored
        rows = load_feature_file(stored) if isinstance(stored, Path) else checked_features(stored, self.name)
        if not self.needs_cutting:
            return rows
        # UniVL's rule: a row is a second, and the second in which the segment ends is included.
        segment = rows[int(entry.start or 0) : None if entry.end is None else int(entry.end) + 1]
        if not len(segment):
            raise UserError(
                f"{self.name} has {len(rows)} rows, but {entry.id} starts at {entry.start:g} s. Check both."
            )
        return segment


def _is_segment(entry: Entry) -> bool:
    return entry.start is not None or entry.end is not None


def _finder_in_folder(folder: Path) -> Callable[[Entry], _Found | None]:
    files = FileIndex(folder, {".npy"})

    def find(entry: Entry) -> _Found | None:
        if path := files.find(entry, entry.video, *entry.aliases):
            return _Found(str(path), path, _is_segment(entry))
        path = files.find(entry, entry.id)  # a file named after a segment holds only that segment
        return _Found(str(path), path, False) if path else None

    return find


def _finder_in_pickle(path: Path) -> Callable[[Entry], _Found | None]:
    try:
        with path.open("rb") as file:
            arrays = {without_extension(str(key)): value for key, value in load_pickle(file, str(path)).items()}
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}. Give a folder of .npy files or a pickle.") from None

    def find(entry: Entry) -> _Found | None:
        for key in (*entry.aliases, entry.video):
            if key in arrays:
                return _Found(f"{key} in {path}", arrays[key], _is_segment(entry))
        return _Found(f"{entry.id} in {path}", arrays[entry.id], False) if entry.id in arrays else None

    return find


def _feature_path(folder: Path, clip: str, key: str) -> Path:
    """The key is in the name, so a run that fails halfway leaves the files of the old manifest as they were."""
    return folder / f"{re.sub(r'[^A-Za-z0-9_-]', '_', clip)[:100]}.{key[:12]}.npy"


def _save(path: Path, rows: np.ndarray) -> None:
    try:
        with atomic_path(path) as partial, partial.open("wb") as file:
            np.save(file, rows)
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}. Make room, or choose another --out.") from None
