"""From clips to captions with any backbone: read, route, fill each module's batches, and generate."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

import torch
from tqdm import tqdm

from mams_core import Batch, Glance, without_dropout
from mams_patches import ranks
from mams_patches.data.manifest import Clip
from mams_patches.data.video import BadVideo
from mams_patches.models.captioner import Captioner

Prediction = dict[str, Any]
_LONGEST_WAIT = 4  # batches' worth of later videos, after which a rare module runs on the few that it has


def predict(captioner: Captioner, clips: Sequence[Clip]) -> list[Prediction]:
    """One prediction for each clip, in order, on every rank. No rank's share is padded."""
    shares = ranks.gather(list(each_prediction(captioner, clips[ranks.rank() :: ranks.world_size()])))
    return [shares[i % len(shares)][i // len(shares)] for i in range(len(clips))]


@torch.no_grad()
def each_prediction(captioner: Captioner, clips: Sequence[Clip]) -> Iterator[Prediction]:
    """In order, each as soon as it and all before it are made."""
    routes: list[Prediction] = []
    captions: dict[int, str] = {}
    done, generators = 0, captioner.generators()
    bar = tqdm(total=len(clips), desc="captioning", unit="video", leave=False, disable=ranks.rank() > 0 or None)
    with without_dropout(captioner.model), bar:
        for module, places, batch in _full_batches(captioner, clips, routes, bar) if clips else ():
            with captioner.autocast():
                found = captioner.adapter.generate(generators[module], batch)
            captions.update(zip(places, map(captioner.text, found), strict=True))
            while done in captions:
                clip, route = clips[done], routes[done]
                times = None if captioner.times is None else captioner.times(clip)
                read = None if times is None else [round(float(times[frame]), 3) for frame in route["frames"]]
                yield {"id": clip.id, "caption": captions.pop(done), **route, "times": read}
                done += 1


def _full_batches(
    captioner: Captioner, clips: Sequence[Clip], routes: list[Prediction], bar: "tqdm[Any]"
) -> Iterator[tuple[int, list[int], Batch]]:
    """Route the clips, adding to `routes`, and hold each module's videos back until they fill a batch."""
    waiting: dict[int, tuple[list[int], Batch]] = {}
    size, failure = captioner.least_batch, None
    try:
        for batch in captioner.batches(clips):
            size, start = max(size, len(batch)), len(routes)
            found, parts = _dispatch(captioner, batch)
            routes += found
            bar.update(len(batch))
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
            for module in [each for each in waiting if start - waiting[each][0][0] >= _LONGEST_WAIT * size]:
                yield module, *waiting.pop(module)
    except BadVideo as error:
        failure = error  # The videos before it still get their captions.
    yield from ((module, places, part) for module, (places, part) in waiting.items())
    if failure is not None:
        raise failure


def _dispatch(
    captioner: Captioner, batch: Batch | Glance
) -> tuple[list[Prediction], list[tuple[int, torch.Tensor, Batch]]]:
    if captioner.mams is not None:
        with captioner.autocast():
            routes, parts = captioner.mams.dispatch(batch)
        return [asdict(route) for route in routes], parts
    assert isinstance(batch, Batch)
    read = batch.valid.repeat_interleave(captioner.adapter.frames_per_slot, dim=1)
    rows = [{"module": "large", "frames": each.nonzero().flatten().tolist(), "significance": None} for each in read]
    return rows, [(0, torch.arange(len(batch), device=read.device), batch)]
