"""Whether two sets of predictions differ by more than the choice of test clips explains."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from mams_patches.scoring.corpus import Tokenizer, build_corpus
from mams_patches.scoring.java import JavaError
from mams_patches.scoring.scores import METRICS, Scores, check_metrics, scored_systems
from mams_patches.scoring.tallies import Tally

RESAMPLES = 1000


@dataclass(frozen=True)
class Difference:
    """One system's score minus the other's, with its 95% interval."""

    value: float
    low: float
    high: float


def compare(
    predictions: Mapping[str, str],
    others: Mapping[str, str],
    references: Mapping[str, Sequence[str]],
    metrics: Sequence[str] = METRICS,
    tokenizer: Tokenizer = "ptb",
    seed: int = 0,
) -> tuple[Scores, Scores, dict[str, Difference | None]]:
    """The scores of both, and `predictions` minus `others` by a paired bootstrap over clips."""
    check_metrics(metrics)
    corpus = build_corpus([predictions, others], references, tokenizer)
    differences: dict[str, Difference | None] = dict.fromkeys(metrics)
    with scored_systems(corpus, metrics) as [(scores, ours), (other_scores, theirs)]:
        for metric in ours:
            try:
                low, high = interval(resampled(ours[metric], seed) - resampled(theirs[metric], seed))
                differences[metric] = Difference(ours[metric].value() - theirs[metric].value(), low, high)
            except JavaError as error:
                scores.notes.append(f"The interval for METEOR was not computed: {error}.")
    return scores, other_scores, differences


def resampled(tally: Tally, seed: int = 0) -> np.ndarray:
    """The metric on each resample of the clips. One seed draws the same clips for every system, which pairs them."""
    generator, clips = np.random.default_rng(seed), len(tally.rows)
    draws = (np.bincount(generator.integers(clips, size=clips), minlength=clips) for _ in range(RESAMPLES))
    return np.array([tally.value(counts) for counts in draws])


def interval(differences: np.ndarray) -> tuple[float, float]:
    low, high = np.percentile(differences, [2.5, 97.5])
    return float(low), float(high)
