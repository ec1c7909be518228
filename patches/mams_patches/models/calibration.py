"""Setting the inference thresholds from training clips."""

import random
from collections.abc import Sequence

from mams_core import without_dropout
from mams_patches import ranks
from mams_patches.data.manifest import Clip
from mams_patches.models.captioner import Captioner, mams_of


def calibration_sample(count: int, limit: int) -> list[int]:
    """The same at most `limit` of `count` training clips, every time."""
    return sorted(random.Random(0).sample(range(count), min(count, limit)))


def calibrate(captioner: Captioner, training_clips: Sequence[Clip], limit: int) -> None:
    """Set the inference thresholds, to the same values on every rank."""
    if (mams := mams_of(captioner.model)) is None:
        return
    if ranks.rank() == 0:
        sample = [training_clips[index] for index in calibration_sample(len(training_clips), limit)]
        with without_dropout(captioner.model):
            mams.calibrate(captioner.batches(sample))
    mams.calibration.values = ranks.gather(mams.calibration.values)[0]
