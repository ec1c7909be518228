"""The scorers that exist only in upstream's Docker image, on pycocotools and pycocoevalcap."""

import importlib
import math
from typing import Any

from mams_patches.hooks import Hooks
from mams_patches.scoring.scores import coco_scores


class COCOEvalCap:
    """Scores from 0 to 1. It has no SPICE, and leaves out a metric that cannot be computed."""

    def __init__(self, references: Any, results: Any, document_frequencies: str) -> None:
        self.references, self.results = references, results
        self.params = {"image_id": references.getImgIds()}
        self.eval: dict[str, float] = {}

    def evaluate(self) -> None:
        keys = self.params["image_id"]
        captions = [self.results.imgToAnns[key][0]["caption"] for key in keys]
        references = [[each["caption"] for each in self.references.imgToAnns[key]] for key in keys]
        scores = coco_scores(captions, references, "ptb")
        self.eval = {name: value for name, value in scores.items() if not math.isnan(value)}


def provide_scorers(hooks: Hooks) -> None:
    importlib.import_module("src.evalcap")
    members: dict[str, dict[str, Any]] = {
        "coco_caption.pycocotools.coco": {"COCO": importlib.import_module("pycocotools.coco").COCO},
        "coco_caption.pycocoevalcap.eval": {"COCOEvalCap": COCOEvalCap},
        # These two serve self-critical training, which the scripts never reach.
        "coco_caption.pycocoevalcap.meteor.meteor": {},
        "cider.pyciderevalcap.ciderD.ciderD": {},
    }
    parents = {name.rsplit(".", cut)[0] for name in members for cut in range(1, name.count(".") + 1)}
    for name in (*sorted(parents), *members):
        hooks.provide_unused(f"src.evalcap.{name}", **members.get(name, {}))
