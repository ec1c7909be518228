"""Reading GIT's weights as they were published, under names that transformers does not all know."""

import logging
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import GitForCausalLM

from mams_patches.errors import UserError
from mams_patches.models.hub import load_pretrained
from mams_patches.models.weights import read_weights

log = logging.getLogger(__name__)
TEMPORAL = "git.img_temporal_embedding."
_PUBLISHED, _CURRENT = "img_temperal_embedding", "img_temporal_embedding"


def read_pretrained(source: str, frames: int, **options: Any) -> dict[str, Tensor]:
    """The weights of a checkpoint file, a model folder or a hub model, with a temporal embedding for each frame."""
    if Path(source).is_file():
        stored = read_weights(Path(source)).items()
        state = {name.replace(_PUBLISHED, _CURRENT): each for name, each in stored if "position_ids" not in name}
    else:
        renaming = {_PUBLISHED: _CURRENT}
        model = load_pretrained(GitForCausalLM, source, dtype=torch.float32, key_mapping=renaming, **options)
        state = dict(model.state_dict())
    if (projection := state.get("git.visual_projection.visual_projection.0.weight")) is None:
        raise UserError(f"{source} does not hold GIT's weights; give a GIT model's folder or hub name")
    require_finite(state, source)
    names = sorted((name for name in state if name.startswith(TEMPORAL)), key=lambda name: (len(name), name))
    if len(known := [state.pop(name) for name in names]) != frames:
        log.info("%s has temporal embeddings for %d frames; spreading them over %d", source, len(known), frames)
    known = known or [torch.zeros(1, 1, projection.shape[1])]
    return state | {f"{TEMPORAL}{index}": known[index * len(known) // frames] for index in range(frames)}


@torch.no_grad()
def fill_temporal_embeddings(model: Any) -> None:
    """`from_pretrained` leaves those that it did not find as raw memory. Read them from where the model came from."""
    embeddings = list(model.git.img_temporal_embedding)
    # transformers marks each tensor that it loads, and torch counts the writes to one.
    unset = [n for n, each in enumerate(embeddings) if not _was_loaded(each) and each._version == 0]
    # A deep copy has lost the marks and the counts. It is known to be untrained if the rest is still as published.
    is_copy = not any(map(_was_loaded, model.parameters()))
    if not unset or (is_copy and not hasattr(model, "_weight_conversions")):  # Only `from_pretrained` sets that.
        return
    source, revision = model.name_or_path, getattr(model.config, "_commit_hash", None)
    try:
        state = read_pretrained(source, len(embeddings), revision=revision or "main")
    except UserError:
        if is_copy:
            return
        raise
    rest = ((state.get(name), each) for name, each in model.named_parameters() if not name.startswith(TEMPORAL))
    if is_copy and not all(read is not None and torch.equal(read.to(each), each) for read, each in rest):
        return
    log.info("taking the temporal embeddings from %s", source)
    for index in unset:
        embeddings[index].copy_(state[f"{TEMPORAL}{index}"])


def require_finite(state: dict[str, Tensor], source: object) -> None:
    for name in (name for name, each in state.items() if each.is_meta or not each.isfinite().all()):
        raise UserError(f"{name} of {source} is unset or not finite; load whole weights")


def _was_loaded(parameter: Tensor) -> bool:
    return bool(getattr(parameter, "_is_hf_initialized", False))
