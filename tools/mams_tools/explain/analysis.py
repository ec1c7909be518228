"""What a router's choices cost in quality, from every video's caption by both modules."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from mams_patches.data.manifest import Clip
from mams_patches.models.captioning import Prediction
from mams_tools.runs.evaluation import cider_of_each, small_share


@dataclass(frozen=True)
class Outcomes:
    """Predictions for the same videos: as routed, all from the largest small module, and all from the large one."""

    routed: Sequence[Prediction]
    small: Sequence[Prediction]
    large: Sequence[Prediction]
    smaller: Sequence[Sequence[Prediction]] = ()
    """All from each of the other small modules, if there are several."""


@dataclass(frozen=True)
class Tradeoff:
    ciders: np.ndarray
    """[N + 1]: the mean CIDEr when the router's k favourites go to the small module."""
    own_share: float
    own_cider: float
    random_cider: float
    """Expected if each module got as many videos as it does, but drawn at random."""

    @property
    def shares(self) -> np.ndarray:
        return np.linspace(0, 1, len(self.ciders))


def tradeoff(outcomes: Outcomes, clips: Sequence[Clip], learned: bool) -> Tradeoff:
    """`learned` is for any router that ranks videos by their score alone."""
    small, large = (np.array(cider_of_each(rows, clips)) for rows in (outcomes.small, outcomes.large))
    # Eq. 3 ranks by f̃ − kept/n, which differs from f̃ between clips of different lengths.
    margins = [
        few["score"] - (0 if learned else len(few["frames"]) / max(len(every["frames"]), 1))
        for few, every in zip(outcomes.small, outcomes.large, strict=True)
    ]
    gains = (small - large)[np.argsort(np.negative(margins), kind="stable")]
    ciders = large.mean() + np.concatenate([[0], gains.cumsum()]) / len(clips)
    forced = (*outcomes.smaller, outcomes.small, outcomes.large)
    means = {rows[0]["module"]: fmean(cider_of_each(rows, clips)) for rows in forced}
    at_random = fmean(means[row["module"]] for row in outcomes.routed)
    return Tradeoff(ciders, small_share(outcomes.routed), fmean(cider_of_each(outcomes.routed, clips)), at_random)
