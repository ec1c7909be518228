"""Caption metrics, computed by pycocoevalcap's scorers."""

from mams_patches.scoring.scores import METRICS, Difference, Scores, compare, score

__all__ = ["METRICS", "Difference", "Scores", "compare", "score"]
