from mams_patches.scoring import METRICS, Difference, Scores, compare, score

__all__ = ["METRICS", "Difference", "Scores", "compare", "score"]
