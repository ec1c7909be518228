"""Setting the inference thresholds from training clips."""

import logging
import random
from collections.abc import Callable, Sequence
from typing import Any

from torch.utils.data import DataLoader

from mams_core import without_dropout
from mams_patches import ranks
from mams_patches.data.manifest import Clip
from mams_patches.errors import UserError
from mams_patches.models.captioner import Captioner

log = logging.getLogger(__name__)


def calibration_sample(count: int, limit: int) -> list[int]:
    """The same at most `limit` of `count` training clips, every time."""
    return sorted(random.Random(0).sample(range(count), min(count, limit)))


def calibration_is_due(captioner: Captioner, *, for_saving: bool) -> bool:
    """Weights that are saved get thresholds even if their routing needs none, since a user may ask for a share."""
    mams = captioner.mams
    return mams is not None and not len(mams.calibration.values) and (for_saving or mams.needs_calibration)


def calibrate(captioner: Captioner, training_clips: Any, limit: int, *, alone: bool = False, **loading: Any) -> None:
    """Set the inference thresholds, to the same values on every rank. A rank that is `alone` sets only its own.

    A script gives upstream's data set as `training_clips`, with the options of its `DataLoader` as `loading`.
    """
    if (mams := captioner.mams) is None:
        return
    if alone or ranks.rank() == 0:
        chosen = calibration_sample(len(training_clips), limit)
        with without_dropout(captioner.model), captioner.autocast():
            if loading:
                mams.calibrate(map(captioner.encode, DataLoader(training_clips, sampler=chosen, **loading)))
            else:
                mams.calibrate(captioner.batches([training_clips[index] for index in chosen]))
    if not alone:
        mams.calibration.values = ranks.gather(mams.calibration.values)[0]


def calibrate_stopped_run(
    captioner: Captioner, training_clips: Callable[[], Sequence[Clip]], limit: int, name: str
) -> None:
    """A run that a signal stopped was saved without thresholds. They are found here if the routing needs them."""
    if not calibration_is_due(captioner, for_saving=False):
        return
    try:
        calibrate(captioner, training_clips(), limit, alone=True)
    except UserError as error:
        raise UserError(
            f"{name} was stopped before it calibrated its routing, and its training clips cannot be read; "
            "finish it with `mams train --resume`, or give --module"
        ) from error
    log.info("%s was stopped before it calibrated its routing, so that was done on its training clips", name)
