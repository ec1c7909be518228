"""What a router's choices cost in quality, from every video's caption by both modules."""

from collections.abc import Sequence
from dataclasses import dataclass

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


@dataclass(frozen=True)
class Tradeoff:
    ciders: np.ndarray
    """[N + 1]: the mean CIDEr when the router's k favourites go to the small module."""
    own_share: float
    own_cider: float

    @property
    def shares(self) -> np.ndarray:
        return np.linspace(0, 1, len(self.ciders))

    @property
    def random_cider(self) -> float:
        """Expected of random routing at `own_share`."""
        return float(self.ciders[0] + self.own_share * (self.ciders[-1] - self.ciders[0]))


def tradeoff(outcomes: Outcomes, clips: Sequence[Clip], learned: bool) -> Tradeoff:
    small, large = (np.array(cider_of_each(rows, clips)) for rows in (outcomes.small, outcomes.large))
    # Eq. 3 ranks by f̃ − kept/n, which differs from f̃ between clips of different lengths.
    margins = [
        few["score"] - (0 if learned else len(few["frames"]) / max(len(every["frames"]), 1))
        for few, every in zip(outcomes.small, outcomes.large, strict=True)
    ]
    gains = (small - large)[np.argsort(np.negative(margins), kind="stable")]
    ciders = large.mean() + np.concatenate([[0], gains.cumsum()]) / len(clips)
    return Tradeoff(ciders, small_share(outcomes.routed), float(np.mean(cider_of_each(outcomes.routed, clips))))
