"""Scores as upstream scripts expect them from the COCO caption tools: under those names, from 0 to 1."""

import logging
import math
from collections.abc import Sequence

from mams_patches.scoring.corpus import Tokenizer
from mams_patches.scoring.scores import score

log = logging.getLogger(__name__)


def coco_scores(captions: Sequence[str], references: Sequence[Sequence[str]], tokenizer: Tokenizer) -> dict[str, float]:
    """`references[i]` are those of `captions[i]`. A metric that could not be computed is NaN."""
    ids = [str(index) for index in range(len(captions))]
    scores = score(dict(zip(ids, captions, strict=True)), dict(zip(ids, references, strict=True)), tokenizer=tokenizer)
    for note in scores.notes:
        log.warning(note)
    named: dict[str, float | None] = {f"Bleu_{order}": value for order, value in enumerate(scores.bleu, 1)}
    named |= {"METEOR": scores.values["meteor"], "ROUGE_L": scores.values["rouge_l"], "CIDEr": scores.values["cider"]}
    return {name: math.nan if value is None else value / 100 for name, value in named.items()}
