"""Captioning clips with any backbone, shared between the ranks."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

import torch
from tqdm import tqdm

from mams_core import Batch, without_dropout
from mams_patches import ranks
from mams_patches.data.manifest import Clip
from mams_patches.models.captioner import Captioner

Prediction = dict[str, Any]


@torch.no_grad()
def predict(captioner: Captioner, clips: Sequence[Clip]) -> list[Prediction]:
    """One prediction for each clip, in order, on every rank. No rank's share is padded."""
    own = clips[ranks.rank() :: ranks.world_size()]
    rows: list[Prediction] = []
    generators = captioner.generators()
    bar = tqdm(total=len(own), desc="captioning", unit="video", leave=False, disable=ranks.rank() > 0 or None)
    with without_dropout(captioner.model), bar:
        for module, places, batch in _full_batches(captioner, own, rows) if own else ():
            for place, caption in zip(places, captioner.adapter.generate(generators[module], batch), strict=True):
                rows[place] = {"caption": captioner.text(caption), **rows[place]}
            bar.update(len(batch))
    shares = ranks.gather(rows)
    return [{"id": clip.id, **shares[i % len(shares)][i // len(shares)]} for i, clip in enumerate(clips)]


def _full_batches(
    captioner: Captioner, clips: Sequence[Clip], routes: list[Prediction]
) -> Iterator[tuple[int, list[int], Batch]]:
    """Route the clips, adding to `routes`, and hold each module's videos back until they fill a batch."""
    waiting: dict[int, tuple[list[int], Batch]] = {}
    size = 0
    for batch in captioner.batches(clips):
        size, start = max(size, len(batch)), len(routes)
        found, parts = _dispatch(captioner, batch)
        routes += found
        for module, rows, part in parts:
            places = (rows + start).tolist()
            if module in waiting:
                earlier_places, earlier = waiting.pop(module)
                places, part = earlier_places + places, earlier.followed_by(part)
            order = torch.arange(len(part), device=rows.device)
            if len(part) >= size:
                yield module, places[:size], part.take(order[:size])
                places, part = places[size:], part.take(order[size:])
            if places:
                waiting[module] = places, part
    yield from ((module, places, part) for module, (places, part) in waiting.items())


def _dispatch(captioner: Captioner, batch: Batch) -> tuple[list[Prediction], list[tuple[int, torch.Tensor, Batch]]]:
    if (mams := captioner.mams) is not None:
        routes, parts = mams.dispatch(batch)
        return [asdict(route) for route in routes], parts
    read = batch.valid.repeat_interleave(captioner.adapter.frames_per_slot, dim=1)
    rows = [{"module": "large", "frames": each.nonzero().flatten().tolist(), "significance": None} for each in read]
    return rows, [(0, torch.arange(len(batch), device=read.device), batch)]
