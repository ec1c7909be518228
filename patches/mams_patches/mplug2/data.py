"""Clips as upstream's annotation files, and what its data set needs in order to read videos safely."""

import copy
import importlib
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NoReturn

import numpy as np
import torch

from mams_patches.data.manifest import Clip
from mams_patches.data.video import Video
from mams_patches.errors import UserError
from mams_patches.files import write_json_lines
from mams_patches.hooks import Hooks

ANNOTATIONS = "train.jsonl"
_DATA_SETS = "dataset.video_downstream_datasets"
_PUNCTUATION = str.maketrans("-/", "  ", "!\"#'()*,.:;?~")


def without_punctuation(text: str) -> str:
    """Upstream's data set takes most of it out of a training caption."""
    return text.translate(_PUNCTUATION)


def export_clips(folder: Path, clips: Sequence[Clip]) -> None:
    """A video's id is its place in `clips`, so a user's id never becomes a path."""
    rows = ({"video_id": str(n), "caption": caption} for n, clip in enumerate(clips) for caption in clip.captions)
    write_json_lines(folder / ANNOTATIONS, rows)


def read_exported_clips(hooks: Hooks, clips: Sequence[Clip], read: Callable[[Clip], np.ndarray]) -> None:
    def read_frames(path: str, **options: Any) -> torch.Tensor:
        return torch.from_numpy(read(clips[int(Path(path).stem)]))

    hooks.replace(importlib.import_module(_DATA_SETS), "read_frames_decord", read_frames)


def script_frames(available: int, count: int) -> np.ndarray:
    """The middle frame of each of `count` parts. A video with too few repeats its last."""
    edges = np.linspace(0, available, min(count, available) + 1).astype(int)
    return np.pad((edges[:-1] + edges[1:] - 1) // 2, (0, max(count - available, 0)), mode="edge")


def random_frames(clip: Clip, count: int, size: int | None) -> np.ndarray:
    """Upstream's sampling for training, a random frame from each of `count` parts, within the clip's segment."""
    assert clip.video is not None
    video = Video(clip.video)
    start, end = video.segment(clip.start, clip.end)
    times = np.concatenate([[start], video.frame_times[(video.frame_times > start) & (video.frame_times < end)]])
    chosen = importlib.import_module("dataset.video_utils.utils").get_frame_indices(count, len(times), sample="rand")
    return video.frames_at(times[chosen], size).pixels


def stop_retrying(hooks: Hooks) -> None:
    """After any error, upstream sleeps and takes the next video, for ever. Only an error from there gets out."""

    def raise_again(seconds: float) -> NoReturn:
        raise

    hooks.replace(importlib.import_module(_DATA_SETS), "time", SimpleNamespace(sleep=raise_again))


def check_annotation_files(config: dict[str, Any]) -> None:
    for key in ("train_file", "test_file"):
        if not Path(config[key]).exists():
            raise UserError(f"{key} {config[key]} does not exist; set it in the --config file")
    if not Path(config["video_root"]).is_dir():
        config["video_root"] = config["video_root"].removesuffix('"')  # a typo in upstream's MSR-VTT file


def check_videos_exist(samples: Any) -> None:
    for name in dict.fromkeys(row["video_id"] for row in samples.ann):
        if not any(Path(samples.video_root, f"{name}{suffix}").is_file() for suffix in (".mp4", ".avi")):
            raise UserError(f"video_root {samples.video_root} has no {name}.mp4 or .avi; set it in the --config file")


def test_transform(config: Mapping[str, Any]) -> Callable[[torch.Tensor], torch.Tensor]:
    no_samples = {**config, "train_file": os.devnull, "test_file": os.devnull, "video_root": ""}
    transform: Any = importlib.import_module("dataset").create_dataset("video_caption", no_samples)[1].transform
    return transform


def as_test_samples(training: Any, test: Any) -> Any:
    """Each training video once, read as test videos are."""
    samples, names = copy.copy(test), dict.fromkeys(row["video_id"] for row in training.ann)
    samples.ann = [{"video_id": name, "golden_captions": []} for name in names]
    return samples
