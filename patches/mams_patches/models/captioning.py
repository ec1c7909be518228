"""From clips to captions with any backbone: read, route, fill each module's batches, and generate."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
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


def each_prediction(captioner: Captioner, clips: Sequence[Clip]) -> Iterator[Prediction]:
    """In order and under a progress bar, each as soon as it and all before it are made."""
    rows = predictions(captioner, [clips] if clips else [])
    yield from tqdm(rows, "captioning", len(clips), leave=False, unit="video", disable=ranks.rank() > 0 or None)


@torch.no_grad()
def predictions(captioner: Captioner, groups: Iterable[Sequence[Clip]], eager: bool = False) -> Iterator[Prediction]:
    """The same for clips that come a group at a time. Nothing is kept of a clip once it has been yielded.

    With `eager` the first batches are small, so that the first captions come soon, and no video waits for long.
    """
    rows: dict[int, Prediction] = {}
    done, generators = 0, captioner.generators()
    with without_dropout(captioner.model):
        for module, places, batch in _full_batches(captioner, groups, rows, eager):
            with captioner.autocast():
                found = captioner.adapter.generate(generators[module], batch)
            for place, caption in zip(places, found, strict=True):
                rows[place]["caption"] = captioner.text(caption)
            while done in rows and rows[done]["caption"] is not None:
                yield rows.pop(done)
                done += 1


def timed_batches(
    captioner: Captioner, groups: Iterable[Sequence[Clip]]
) -> Iterator[tuple[Batch | Glance, list[tuple[str, np.ndarray | None]]]]:
    """Each batch, with the id and the frames' times of each of its clips."""
    for group in groups:
        clips = iter(group)
        for batch in captioner.batches(group):
            times = captioner.times or (lambda clip: None)
            yield batch, [(clip.id, times(clip)) for clip in itertools.islice(clips, len(batch))]


def _full_batches(
    captioner: Captioner, groups: Iterable[Sequence[Clip]], routed: dict[int, Prediction], eager: bool
) -> Iterator[tuple[int, list[int], Batch]]:
    """Route the clips, adding to `routed`, and hold each module's videos back until they fill a batch."""
    waiting: dict[int, tuple[list[int], Batch]] = {}
    size, count, failure, wait = 1, 0, None, 1 if eager else _LONGEST_WAIT
    try:
        for batch, clips in timed_batches(captioner, groups):
            start, count, done = count, count + len(batch), count - len(routed)
            size = max(size, len(batch), min(captioner.least_batch, done) if eager else captioner.least_batch)
            routes, parts = _dispatch(captioner, batch)
            for place, ((name, times), route) in enumerate(zip(clips, routes, strict=True), start):
                read = None if times is None else [round(float(times[frame]), 3) for frame in route["frames"]]
                routed[place] = {"id": name, "caption": None, **route, "times": read}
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
            for module in [each for each in waiting if start - waiting[each][0][0] >= wait * size]:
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
