"""Captioning clips with any backbone, shared between the ranks."""

import random
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import torch
from tqdm import tqdm

from mams_core import Adapter, Mams, MamsConfig, without_dropout
from mams_patches.runtime import ranks
from mams_patches.runtime.backbone import Captioner
from mams_patches.runtime.manifest import Clip
from mams_patches.runtime.training.sampling import derived_seed

Prediction = dict[str, Any]
_NOISE_STREAM = 1


def mams_of(model: torch.nn.Module) -> Mams | None:
    found = getattr(model, "mams", None)
    return found if isinstance(found, Mams) else None


def attach_mams(model: torch.nn.Module, adapter: Adapter, config: MamsConfig | None, seed: int) -> Mams | None:
    """Give `model` its `mams` submodule, with noise of this rank's own. Nothing happens without a `config`."""
    if config is not None:
        model.mams = Mams(adapter, config, seed=derived_seed(seed, ranks.rank(), _NOISE_STREAM))
    return mams_of(model)


def calibration_sample(count: int, limit: int) -> list[int]:
    """The same at most `limit` of `count` training clips, every time."""
    return sorted(random.Random(0).sample(range(count), min(count, limit)))


def calibrate(captioner: Captioner, training_clips: Sequence[Clip], limit: int) -> None:
    """Set the inference thresholds, to the same values on every rank."""
    if (mams := mams_of(captioner.model)) is None:
        return
    if ranks.rank() == 0:
        with without_dropout(captioner.model):
            mams.calibrate(
                captioner.batches([training_clips[i] for i in calibration_sample(len(training_clips), limit)])
            )
    mams.calibration.values = ranks.gather(mams.calibration.values)[0]


@torch.no_grad()
def predict(captioner: Captioner, clips: Sequence[Clip]) -> list[Prediction]:
    """One prediction for each clip, in order, on every rank. No rank's share is padded."""
    mams, adapter = mams_of(captioner.model), captioner.adapter
    own = clips[ranks.rank() :: ranks.world_size()]
    rows: list[Prediction] = []
    bar = tqdm(total=len(own), desc="captioning", unit="video", leave=False, disable=ranks.rank() > 0 or None)
    with without_dropout(captioner.model), bar:
        for batch in captioner.batches(own) if own else ():
            if mams is not None:
                rows += [
                    {"caption": captioner.text(each.caption), **asdict(each.route)} for each in mams.generate(batch)
                ]
            else:
                read = batch.valid.repeat_interleave(adapter.frames_per_slot, dim=1)
                for caption, frames in zip(adapter.generate(adapter.large, batch), read, strict=True):
                    route = {"module": "large", "frames": frames.nonzero().flatten().tolist(), "significance": None}
                    rows.append({"caption": captioner.text(caption), **route})
            bar.update(len(batch))
    shares = ranks.gather(rows)
    return [{"id": clip.id, **shares[i % len(shares)][i // len(shares)]} for i, clip in enumerate(clips)]
