"""The feature rows of a clip that the model reads, and clips as the files of upstream's `youcook` loader.

Its `msrvtt` loader is no use here: that splits by position, so it would train on any test clip among the first 6,513.
"""

import functools
import pickle
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mams_patches.data.frame_cache import check_videos
from mams_patches.data.manifest import Clip, load_features
from mams_patches.data.video import read_frames
from mams_patches.errors import UserError
from mams_patches.files import atomic_path, write_text
from mams_patches.training.clip_reader import ClipReader
from mams_patches.univl.settings import UniVLSettings

IDS, TEXTS, FEATURES = "clips.csv", "texts.pickle", "features.pickle"
_THUMBNAIL = 224


class FeatureReader(ClipReader):
    def __init__(self, settings: UniVLSettings) -> None:
        super().__init__(settings)
        self.settings = settings

    def unreadable(self, clips: Sequence[Clip], skip_bad: bool) -> list[Clip]:
        extracts = self.settings.feature_model is not None
        bad = check_videos([clip for clip in clips if extracts and clip.features is None], self.workers, skip_bad)
        for clip in (clip for clip in clips if not extracts or clip.features is not None):
            try:
                model_rows(self.settings, clip)
            except UserError:
                if not skip_bad or clip.features is None:
                    raise
                bad.append(clip)
        return bad

    def times(self, clip: Clip) -> None:
        return None

    def pictures(self, clip: Clip) -> np.ndarray | None:
        if clip.video is None or not clip.video.exists():
            return None
        available = len(all_rows(self.settings, clip))
        frames = read_frames(clip.video, available, size=_THUMBNAIL, start=clip.start, end=clip.end)
        return frames.pixels[chosen_rows(self.settings, available)]


def chosen_rows(settings: UniVLSettings, available: int) -> np.ndarray:
    count = min(available, settings.frames)
    if settings.frame_sampling == "first":
        return np.arange(count)
    return (2 * np.arange(count) + 1) * available // (2 * count)


def all_rows(settings: UniVLSettings, clip: Clip) -> np.ndarray:
    """The clip's features, or those of its video from the image model that made the training features."""
    if clip.features is not None or clip.video is None:
        return load_features(clip)
    if settings.feature_model is None:
        raise UserError(
            f"{clip.id} is a video, but univl reads features and no image model is known for them; "
            "give .npy files, or train on a manifest from `mams prepare --feature-model` "
            "(for a checkpoint of upstream's script, --set feature_model=NAME)"
        )
    rows: np.ndarray = _extractor(settings.feature_model).extract(clip.video, clip.start, clip.end)
    return rows


def model_rows(settings: UniVLSettings, clip: Clip) -> np.ndarray:
    rows = all_rows(settings, clip)
    if settings.feature_width not in (None, rows.shape[1]):
        source = clip.features or clip.video
        raise UserError(f"{source} gives features of width {rows.shape[1]}; this model reads {settings.feature_width}")
    return rows[chosen_rows(settings, len(rows))]


@functools.cache
def _extractor(name: str) -> Any:
    from mams_patches.models.features import FeatureExtractor  # transformers takes seconds to import

    return FeatureExtractor(name)


def export_clips(folder: Path, clips: Sequence[Clip], settings: UniVLSettings, *, with_captions: bool) -> None:
    """Each clip becomes a video with one segment per caption, or else one segment with an empty caption."""
    # Users' ids stay out of the csv, where pandas would take 007 for a number and NA for nothing.
    named = {f"clip{index}": clip for index, clip in enumerate(clips)}
    features = {name: model_rows(settings, clip) for name, clip in named.items()}
    texts = {}
    for name, clip in named.items():
        captions = list(clip.captions) if with_captions else [""]
        segment = {"start": 0, "end": len(features[name]), "transcript": clip.transcript or settings.missing_transcript}
        texts[name] = {"text": captions, **{key: [value] * len(captions) for key, value in segment.items()}}
    write_text(folder / IDS, "video_id,feature_file\n" + "".join(f"{name},{name}\n" for name in named))
    for file, content in ((TEXTS, texts), (FEATURES, features)):
        with atomic_path(folder / file) as partial, partial.open("wb") as stream:
            pickle.dump(content, stream)
