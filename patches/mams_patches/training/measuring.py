"""Calibration and validation that give way, within one batch, when any rank is asked to stop."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any

from mams_patches import ranks
from mams_patches.data.manifest import Clip
from mams_patches.hooks import Hooks
from mams_patches.models.calibration import calibrate
from mams_patches.models.captioner import Captioner
from mams_patches.models.captioning import each_prediction
from mams_patches.scoring import score

Stopped = Callable[[], int]


def calibrate_unless_stopped(captioner: Captioner, clips: Sequence[Clip], limit: int, stopped: Stopped) -> bool:
    """Whether it got to the end. If not, the model is left without thresholds."""
    if any(ranks.gather(stopped())):
        return False
    with _batches_until(stopped, captioner):
        calibrate(captioner, clips, limit)
    if (was_cut := any(ranks.gather(stopped()))) and (mams := captioner.mams) is not None:
        mams.calibration.values = mams.calibration.values[:0]
    return not was_cut


def score_unless_stopped(captioner: Captioner, clips: Sequence[Clip], metric: str, stopped: Stopped) -> float | None:
    with _batches_until(stopped, captioner):
        rows = list(each_prediction(captioner, clips[ranks.rank() :: ranks.world_size()]))
    shares, requests = zip(*ranks.gather((rows, stopped())), strict=True)
    if any(requests):
        return None
    captions = {row["id"]: row["caption"] for share in shares for row in share}
    return score(captions, {clip.id: clip.captions for clip in clips}, [metric], tokenizer="python").values[metric]


@contextmanager
def _batches_until(stopped: Stopped, captioner: Captioner) -> Iterator[None]:
    def batches(original: Callable[..., Any], clips: Sequence[Clip]) -> Iterator[Any]:
        with closing(original(clips)) as coming:
            for batch in coming:
                yield batch
                if stopped():
                    return

    with Hooks() as hooks:
        hooks.wrap(captioner, "batches", batches)
        yield
