"""Caption metrics, computed by pycocoevalcap's scorers."""

from mams_patches.scoring.bootstrap import Difference, compare
from mams_patches.scoring.scores import METRICS, Scores, score

__all__ = ["METRICS", "Difference", "Scores", "compare", "score"]
