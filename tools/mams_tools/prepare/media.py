"""Giving each clip its video or its features."""

import hashlib
import logging
import re
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from tqdm import tqdm

from mams_patches.data.fields import without_extension
from mams_patches.data.frame_cache import check_videos, content_key
from mams_patches.data.manifest import Clip, checked_features, load_feature_file, save_feature_file, video_of
from mams_patches.data.prefetch import for_each_video
from mams_patches.errors import UserError
from mams_tools.prepare.entries import Entry, Splits
from mams_tools.prepare.file_index import FileIndex, VideoIndex
from mams_tools.prepare.safe_pickle import load_pickle

log = logging.getLogger(__name__)

_REASONS_SHOWN = 5
_ACTIVITYNET_ID = re.compile(r"v_([\w-]{11})")  # around a YouTube id
_VATEX_ID = re.compile(r"([\w-]{11})_(\d{6})_(\d{6})")  # YouTube id, start, end


@dataclass
class Matched:
    clips: list[Clip] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)  # video names
    bad: list[str] = field(default_factory=list)  # clip ids
    notes: list[str] = field(default_factory=list)

    def drop(self, bad: list[Clip]) -> None:
        ids = {clip.id for clip in bad}
        self.bad += [clip.id for clip in bad]
        self.clips = [clip for clip in self.clips if clip.id not in ids]


def clip_of(entry: Entry) -> Clip:
    captions = tuple(entry.captions)
    return Clip(entry.id, entry.split, captions, start=entry.start, end=entry.end, transcript=entry.transcript)


def match_videos(entries: list[Entry], videos: VideoIndex, workers: int, skip_bad: bool) -> Matched:
    matched, splits = Matched(), Splits()
    for entry in entries:
        clip, path = clip_of(entry), videos.find(entry, entry.video, *entry.aliases)
        if not path and (found := _ACTIVITYNET_ID.fullmatch(entry.video)):
            path = videos.find(entry, found[1])
        if path:
            splits.put(str(path.resolve()), entry.split, entry.where)  # two names can lead to one file
            matched.clips.append(replace(clip, video=path))
        elif segment := _in_whole_video(entry, videos):
            matched.clips.append(segment)
            matched.notes = matched.notes or [
                f"{entry.where}: ids such as {entry.video} have no file, so their times are cut from the whole video. "
                "If the files are cut already, name them after the whole id."
            ]
        else:
            matched.missing.append(entry.video)
    matched.drop(check_videos(matched.clips, workers, skip_bad))
    return matched


def _in_whole_video(entry: Entry, videos: VideoIndex) -> Clip | None:
    found = _VATEX_ID.fullmatch(entry.video)
    if not found or entry.start or entry.end or found[2] >= found[3] or not (path := videos.find(entry, found[1])):
        return None
    return replace(clip_of(entry), video=path, start=float(found[2]), end=float(found[3]))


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
            save_feature_file(path, extractor.extract(video_of(clip), clip.start, clip.end))

    matched.drop(for_each_video(extract, matched.clips, 1, skip_bad, "Extracting"))
    matched.clips = [replace(clip, features=paths[clip.id], feature_model=model_name) for clip in matched.clips]


def match_features(entries: list[Entry], source: Path, folder: Path, skip_bad: bool) -> Matched:
    """Whole .npy files stay where they are. Segments and pickled arrays are written to `folder`, a file a clip."""
    store = FileIndex.under(source, {".npy"}) if source.is_dir() else _read_pickle(source)
    matched, widths = Matched(), {}
    for entry in tqdm(entries, desc="Features", unit="clip", disable=None, leave=False):
        if (found := _find(entry, store, source)) is None:
            matched.missing.append(entry.video)
            continue
        try:
            rows = found.rows(entry)
        except UserError as error:
            if not skip_bad:
                raise UserError(f"{error} Or pass --skip-bad to leave it out.") from None
            if len(matched.bad) < _REASONS_SHOWN:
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
            save_feature_file(path, rows)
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


def _find(entry: Entry, store: FileIndex | dict[str, object], source: Path) -> _Found | None:
    is_segment = entry.start is not None or entry.end is not None
    # What is named after a segment holds only that segment.
    if isinstance(store, FileIndex):
        for names, needs_cutting in (((entry.video, *entry.aliases), is_segment), ((entry.id,), False)):
            if path := store.find(entry, *names):
                return _Found(str(path), path, needs_cutting)
        return None
    keys = [*((key, is_segment) for key in (*entry.aliases, entry.video)), (entry.id, False)]
    return next((_Found(f"{key} in {source}", store[key], cut) for key, cut in keys if key in store), None)


def _read_pickle(path: Path) -> dict[str, object]:
    try:
        with path.open("rb") as file:
            return {without_extension(str(key)): value for key, value in load_pickle(file, str(path)).items()}
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}. Give a folder of .npy files or a pickle.") from None


def _feature_path(folder: Path, clip: str, key: str) -> Path:
    """The key is in the name, so a run that fails halfway leaves the files of the old manifest as they were."""
    return folder / f"{re.sub(r'[^A-Za-z0-9_-]', '_', clip)[:100]}.{key[:12]}.npy"
