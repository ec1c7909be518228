"""Setting the inference thresholds from training clips."""

import random
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from mams_core import without_dropout
from mams_patches import ranks
from mams_patches.models.captioner import Captioner


def calibration_sample(count: int, limit: int) -> list[int]:
    """The same at most `limit` of `count` training clips, every time."""
    return sorted(random.Random(0).sample(range(count), min(count, limit)))


def calibration_is_due(captioner: Captioner, *, for_saving: bool) -> bool:
    """Weights that are saved get thresholds even if their routing needs none, since a user may ask for a share."""
    mams = captioner.mams
    return mams is not None and not len(mams.calibration.values) and (for_saving or mams.needs_calibration)


def calibrate(
    captioner: Captioner,
    training_clips: Sequence[Any],
    limit: int,
    *,
    load: Callable[[list[Any]], Iterable[Any]] | None = None,
    alone: bool = False,
) -> None:
    """Set the inference thresholds, to the same values on every rank.

    A script with data of its own gives any keys as `training_clips`, and a `load` that reads some as `captioner.load`
    would. A rank that is `alone` neither waits for the others nor tells them.
    """
    if (mams := captioner.mams) is None:
        return
    if alone or ranks.rank() == 0:
        sample = [training_clips[index] for index in calibration_sample(len(training_clips), limit)]
        with without_dropout(captioner.model):
            mams.calibrate(map(captioner.encode, load(sample)) if load else captioner.batches(sample))
    if not alone:
        mams.calibration.values = ranks.gather(mams.calibration.values)[0]
