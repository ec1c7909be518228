"""`mams prepare` from end to end: read the annotations, match them to files, write the manifest."""

import json
import logging
from dataclasses import dataclass
from pathlib import Path

from mams_patches.data.fields import SPLITS, some_of, without_extension
from mams_patches.data.manifest import Clip, write_manifest
from mams_patches.errors import UserError
from mams_patches.files import own_output, require_replaceable
from mams_tools.prepare import custom, media, msrvtt, msvd, youcook2
from mams_tools.prepare.annotation_files import read_annotation_files
from mams_tools.prepare.custom.reader import splits_in_paths
from mams_tools.prepare.entries import Annotations, Entry
from mams_tools.prepare.file_index import FileIndex, VideoIndex

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Request:
    dataset: str
    annotations: list[Path]
    out: Path
    videos: Path | None = None
    features: Path | None = None
    feature_model: str | None = None
    skip_bad: bool = False
    val_share: float = 0.1
    test_share: float = 0.1
    seed: int = 0
    workers: int = 1
    video_column: str | None = None
    caption_columns: tuple[str, ...] = ()


@dataclass(frozen=True)
class Report:
    splits: dict[str, dict[str, int]]  # videos, clips and captions in each
    left_out: dict[str, list[str]]  # by reason: missing, bad, uncaptioned, unlisted
    notes: list[str]


def prepare_manifest(request: Request) -> Report:
    _check(request)
    videos = VideoIndex(request.videos) if request.videos else None
    annotations = _read_annotations(request, videos)
    entries = [entry for entry in annotations.entries if entry.captions]
    if not entries:
        raise UserError(f"no captions were found in {some_of(request.annotations)}. Give a file that has some.")
    matched = _match(request, entries, videos)
    if not matched.clips and matched.bad:
        raise UserError(f"none of the {len(matched.bad):,} clips that were found can be read. Fetch them again.")
    if not matched.clips:
        raise UserError(
            f"{request.videos or request.features} has none of the annotated videos ({some_of(matched.missing, 3)}). "
            "Check the path, and that the files are named after the ids."
        )
    with own_output(request.out):
        write_manifest(request.out, matched.clips)
    left_out = {
        "missing": list(dict.fromkeys(matched.missing)),
        "bad": annotations.bad + matched.bad,
        "uncaptioned": [entry.id for entry in annotations.entries if not entry.captions],
        "unlisted": annotations.unlisted,
    }
    notes = annotations.notes + matched.notes
    if videos and annotations.is_drawn and _lie_in_split_folders(matched.clips, videos.folder):
        notes.append(
            f"{request.videos} has a folder for each split, but the splits are drawn at random. "
            "To keep them, put the folder in each video's name, as in test/a.mp4."
        )
    splits = _counts(matched.clips, entries)
    if "train" in splits and "val" not in splits:
        cure = "Add videos, or raise --val-share" if annotations.is_drawn else "Give some clips the split `val`"
        notes.append(f"The val split is empty, so training cannot choose a checkpoint on it. {cure}.")
    for note in notes:
        log.warning("%s", note)
    return Report(splits, left_out, notes)


def _lie_in_split_folders(clips: list[Clip], folder: Path) -> bool:
    return bool(splits_in_paths({clip.video.relative_to(folder).as_posix() for clip in clips if clip.video}))


def _check(request: Request) -> None:
    if request.videos and request.features:
        raise UserError("--videos and --features exclude each other. Write one manifest for each.")
    if request.feature_model and not request.videos:
        raise UserError("--feature-model extracts features from videos. Add --videos.")
    if (request.video_column or request.caption_columns) and request.dataset != "custom":
        raise UserError("--video-column and --caption-column are for `mams prepare custom`. Use it, or leave them out.")
    if request.out.is_dir():
        raise UserError(f"--out {request.out} is a folder. Name a file, such as {request.out / 'manifest.jsonl'}.")
    require_replaceable(request.out, _is_prepared, "a manifest")


def _is_prepared(path: Path) -> bool:
    """Each line is a clip, spaced and escaped exactly as `write_manifest` does it."""
    with path.open(encoding="ascii") as lines:
        rows = ((line, json.loads(line)) for line in lines)
        return all(line == json.dumps(row) + "\n" and row["id"] and row["captions"] for line, row in rows)


def _read_annotations(request: Request, videos: VideoIndex | None) -> Annotations:
    sources = read_annotation_files(request.annotations, request.out)
    match request.dataset:
        case "msvd":
            return msvd.read(sources, videos.stems if videos else ())
        case "msrvtt":
            return msrvtt.read(sources)
        case "youcook2":
            return youcook2.read(sources)
        case "custom":
            names = custom.Names(request.video_column, request.caption_columns)
            draw = custom.Draw(request.val_share, request.test_share, request.seed)
            return custom.read(sources, names, draw, _stems(request, videos), request.skip_bad)
    raise UserError(f"there is no data set called {request.dataset!r}. Use msvd, msrvtt, youcook2 or custom.")


def _stems(request: Request, videos: VideoIndex | None) -> set[str]:
    if request.features and request.features.is_dir():
        return {without_extension(stem) for stem in FileIndex.under(request.features, {".npy"}).stems}
    return videos.stems if videos else set()


def _match(request: Request, entries: list[Entry], videos: VideoIndex | None) -> media.Matched:
    feature_folder = request.out.absolute().with_name(f"{request.out.stem}-features")
    if request.features:
        return media.match_features(entries, request.features, feature_folder, request.skip_bad)
    if videos is None:
        return media.Matched([media.clip_of(entry) for entry in entries])
    matched = media.match_videos(entries, videos, request.workers, request.skip_bad)
    if request.feature_model and matched.clips:
        media.extract_features(matched, request.feature_model, feature_folder, request.skip_bad)
    return matched


def _counts(clips: list[Clip], entries: list[Entry]) -> dict[str, dict[str, int]]:
    video_of = {entry.id: entry.video for entry in entries}
    return {
        split or "none": {
            "videos": len({video_of[clip.id] for clip in members}),
            "clips": len(members),
            "captions": sum(len(clip.captions) for clip in members),
        }
        for split in (*SPLITS, None)
        if (members := [clip for clip in clips if clip.split == split])
    }
