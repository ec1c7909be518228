"""Clips as upstream's TSV data sets, on our video reader. Where upstream would train on black frames, this raises."""

import functools
import itertools
import json
import logging
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mams_patches.data.manifest import Clip
from mams_patches.data.video import Video
from mams_patches.errors import UserError
from mams_patches.files import write_json, write_text

log = logging.getLogger(__name__)
_MOST_OBLONG = 32  # Upstream scales the short side up before it crops a square, which for a strip takes gigabytes.
DATA_SET = "clips.yaml"


def export_clips(folder: Path, clips: Sequence[Clip]) -> None:
    """A clip's key is its place in `clips`, because upstream splits users' ids and paths at tabs and underscores."""
    files = {name: folder / f"mams.{name}.tsv" for name in ("img", "caption", "caption_linelist")}
    captions = (json.dumps([{"caption": caption} for caption in clip.captions]) for clip in clips)
    write_tsv(files["img"], ((key, key) for key in range(len(clips))))
    write_tsv(files["caption"], enumerate(captions))
    write_tsv(
        files["caption_linelist"], ((key, n) for key, clip in enumerate(clips) for n in range(len(clip.captions)))
    )
    write_json(folder / DATA_SET, {name: file.name for name, file in files.items()})  # JSON is YAML too.


def write_tsv(file: Path, rows: Iterable[Sequence[object]]) -> None:
    """With the index of line offsets that upstream seeks by."""
    lines = ["\t".join(map(str, row)) + "\n" for row in rows]
    offsets = itertools.accumulate((len(line.encode()) for line in lines[:-1]), initial=0)
    write_text(file, "".join(lines))
    write_text(file.with_suffix(".lineidx"), "".join(f"{offset}\n" for offset in offsets))


def channels_first(pixels: np.ndarray) -> Tensor:
    """uint8 [T, H, W, 3] as upstream's decoder gives it. A thin strip loses its ends."""
    longest = _MOST_OBLONG * min(pixels.shape[1:3])
    top, left = (max(side - longest, 0) // 2 for side in pixels.shape[1:3])
    return torch.from_numpy(pixels[:, top : top + longest, left : left + longest]).permute(0, 3, 1, 2)


def script_frames(available: int, count: int) -> np.ndarray:
    """Evenly spaced from the first to the last, and rounded as torch rounds them."""
    return torch.linspace(0, available - 1, count).long().numpy()


def extract_frames(
    path: str,
    target_fps: int,
    num_frames: int,
    multi_thread_decode: bool,
    sampling_strategy: str,
    safeguard_duration: bool,
    start: float | None,
    end: float | None,
) -> tuple[Tensor, None]:
    """In place of `extract_frames_from_video_path`, and like it evenly spaced from the first frame to the last."""
    if sampling_strategy != "uniform":
        raise UserError(f"decoder_sampling_strategy {sampling_strategy!r} is not supported; use uniform")
    video = Video(Path(path))
    times = video.frame_times
    if start is not None and end is not None:
        first, last = np.searchsorted(times, video.segment(start, end), side="right") - 1
        times = times[first : last + 1]
    return channels_first(video.frames_at(times[script_frames(len(times), num_frames)]).pixels), None


def refuse_damaged_frames(samples: Any) -> None:
    """For a data set whose TSV holds the frames. Upstream catches a frame's error and goes on with a black one."""

    def get_visual_data(original: Callable[..., Any], row: int, *segment: float | None) -> Any:
        damaged.clear()
        frames, is_video = original(row, *segment)
        if damaged:
            raise _damaged(samples, row)
        if not is_video:
            _warn_of_stills(samples.visual_file, samples.decoder_num_frames)
        return frames, is_video

    def get_image(original: Callable[[str], np.ndarray], encoded: str) -> np.ndarray:
        try:
            return original(encoded)
        except Exception:  # Upstream subscripts the None that its decoder returns.
            damaged.append(encoded)
            return np.zeros((1, 3, 1, 1), np.uint8)

    def get_frames_from_tsv(original: Callable[..., Any], frames: Sequence[str]) -> Any:
        try:
            return original(frames)
        except ValueError:  # They differ in size, and so cannot be stacked.
            damaged.append("")

    damaged: list[str] = []
    for wrapper in (get_visual_data, get_image, get_frames_from_tsv):
        setattr(samples, wrapper.__name__, functools.partial(wrapper, getattr(samples, wrapper.__name__)))


def one_row_a_video(samples: Any) -> None:
    """A line list has a row for each caption, and upstream would caption a video once for each of them."""
    first_captions = dict(zip(reversed(samples.img_line_list), reversed(samples.cap_line_list), strict=True))
    samples.img_line_list = sorted(first_captions)
    samples.cap_line_list = [first_captions[video] for video in samples.img_line_list]


def _damaged(samples: Any, row: int) -> UserError:
    return UserError(f"{samples.visual_file} has a damaged frame for {samples.image_keys[row]}; extract it again")


@functools.cache
def _warn_of_stills(file: str, frames: int) -> None:
    log.warning("warning: %s has rows of fewer than %d frames, of which upstream repeats only the last", file, frames)
