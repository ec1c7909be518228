"""Upstream's beam search, driven for one generator and its videos."""

import inspect
from typing import Any

import torch
from torch import Tensor

from mams_core import Batch
from mams_patches.models.cached_search import Rules
from mams_patches.univl.adapter import Generator, generator_inputs


def upstream_search(
    script: dict[str, Any], tokenizer: Any, rules: Rules, generator: Generator, batch: Batch
) -> list[list[int]]:
    """The best token ids of each video, from the script's own `Beam` and `beam_decode_step`."""

    def logits(text: Tensor, video: Tensor, text_ids: None, *masks_and_caption: Tensor, **flags: bool) -> Any:
        return generator(text, video, *masks_and_caption)

    decode_step = inspect.unwrap(script["beam_decode_step"])
    device = batch.tokens.device
    beams = [script["Beam"](rules.beams, device=device, tokenizer=tokenizer) for _ in range(len(batch))]
    unfinished = list(range(len(batch)))
    for length in range(1, rules.max_steps + 1):
        rows = torch.tensor(unfinished, device=device).repeat_interleave(rules.beams)
        text, video, *masks = generator_inputs(batch.take(rows))
        places = {clip: place for place, clip in enumerate(unfinished)}
        unfinished = decode_step(logits, beams, length, places, rules.beams, device, (text, video, None, *masks))
        if not unfinished:
            break
    return [best for (best,) in script["collect_hypothesis_and_scores"](beams, 1)[0]]
