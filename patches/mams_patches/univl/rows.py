"""Which feature rows of a clip the model reads."""

import functools
from typing import Any

import numpy as np

from mams_patches.data.manifest import Clip, load_features
from mams_patches.errors import UserError
from mams_patches.univl.settings import UniVLSettings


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
