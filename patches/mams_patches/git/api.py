"""Adding MAMS to a `GitForCausalLM` that the user already has."""

import functools
import os
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import GitForCausalLM
from transformers.modeling_outputs import CausalLMOutputWithPast

from mams_core import Batch, Glance, Mams, MamsConfig, without_dropout
from mams_patches.errors import UserError
from mams_patches.files import read_record, write_json
from mams_patches.git.adapter import GitAdapter, read_video
from mams_patches.git.published import fill_temporal_embeddings, require_finite
from mams_patches.hooks import Hooks
from mams_patches.models.captioner import attach_mams, mams_of
from mams_patches.models.hub import require_transformers
from mams_patches.models.weights import account_for, read_weights, save_weights, without_mams

FORMAT = 1
CONFIG_FILE, WEIGHTS_FILE = "mams_config.json", "mams.safetensors"


def attach(model: Any, config: MamsConfig | None = None, *, seed: int = 0) -> Any:
    """Add MAMS to `model` in place, and return it. Do this before building the optimiser.

    From then on, a call with `labels` gives MAMS's loss, and `generate` routes each video.
    Temporal embeddings that `from_pretrained` left unset get their published values.
    """
    require_transformers()
    if not isinstance(model, GitForCausalLM):
        raise UserError(f"expected a GitForCausalLM, not a {type(model).__name__}")
    if mams_of(model) is not None:
        raise UserError("this model already has MAMS; remove it first")
    if not model.config.num_image_with_embedding:
        raise UserError("this GIT model reads single images; load it with num_image_with_embedding=FRAMES")
    fill_temporal_embeddings(model)
    require_finite(model.state_dict(), "this model")
    attach_mams(model, GitAdapter(model), config or MamsConfig(), seed)
    model.mams.train(model.training)
    # A subclass, and not patched methods, so that a deep copy of the model uses its own MAMS.
    plain: type = type(model)
    model.__class__ = _with_mams(plain)
    return model


def remove(model: Any) -> Any:
    """Take MAMS off `model` in place, and return it. What training did to the large module stays."""
    _mams(model)
    del model.mams
    model.__class__ = type(model).__base__
    return model


def calibrate(model: Any, videos: Iterable[Tensor]) -> None:
    """Set the thresholds for routing by share, from batches [B, T, 3, H, W] of a few hundred training videos."""
    with without_dropout(model):
        _mams(model).calibrate(_encode(model, pixels.to(model.device)) for pixels in videos)


def save(model: Any, folder: str | os.PathLike[str], **options: Any) -> None:
    """Write an ordinary transformers folder of the large model, with MAMS's config and weights beside it."""
    mams, folder = _mams(model), Path(folder)
    large = without_mams(model.state_dict())
    with Hooks() as hooks:
        hooks.replace(model, "mams", torch.nn.Module())
        model.__class__.__base__.save_pretrained(model, folder, **{**options, "state_dict": large})
    save_weights(mams.state_dict(), folder / WEIGHTS_FILE)
    write_json(folder / CONFIG_FILE, {"format": FORMAT, "config": asdict(mams.config)})


def load(folder: str | os.PathLike[str], **options: Any) -> Any:
    """Read what `save` wrote. `options` go to `GitForCausalLM.from_pretrained`."""
    folder = Path(folder)
    if not (folder / CONFIG_FILE).is_file():
        raise UserError(f"{folder} has no {CONFIG_FILE}; to add MAMS to a plain GIT model, use attach")
    config = MamsConfig().updated(**read_record(folder / CONFIG_FILE, FORMAT)["config"])
    model = attach(GitForCausalLM.from_pretrained(folder, **options), config)
    state = read_weights(folder / WEIGHTS_FILE)
    account_for(model.mams, state, folder / WEIGHTS_FILE)
    model.mams.load_state_dict(state)
    return model


def _mams(model: Any) -> Mams:
    if (mams := mams_of(model)) is None:
        raise UserError("this model has no MAMS; attach it first")
    return mams


def _encode(model: Any, pixels: Tensor | None, **extras: Tensor | None) -> Batch | Glance:
    frames = model.config.num_image_with_embedding
    if pixels is None or pixels.ndim != 5 or pixels.shape[1] != frames:
        found = None if pixels is None else list(pixels.shape)
        raise UserError(f"pixel_values must be [videos, {frames} frames, channels, height, width], not {found}")
    return read_video(model, pixels, **{name: value for name, value in extras.items() if value is not None})


@functools.cache
def _with_mams(base: Any) -> type:
    @functools.wraps(base.forward)  # transformers reads the signature
    def forward(
        self: Any, input_ids: Any = None, attention_mask: Any = None, *rest: Any, labels: Any = None, **options: Any
    ) -> Any:
        if labels is None:
            return base.forward(self, input_ids, attention_mask, *rest, **options)
        mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask
        batch = _encode(self, options.get("pixel_values"), input_ids=input_ids, attention_mask=mask, labels=labels)
        losses = self.mams(batch)
        return CausalLMOutputWithPast(loss=losses.total, logits=torch.stack(losses.outputs))

    @torch.no_grad()
    def generate(
        self: Any, pixel_values: Any = None, *, input_ids: Any = None, attention_mask: Any = None, **options: Any
    ) -> Any:
        with_routes = options.pop("return_routes", False)
        if options.get("return_dict_in_generate"):
            raise UserError("return_dict_in_generate cannot merge two modules' outputs; use return_routes=True")
        with without_dropout(self):
            batch = _encode(self, pixel_values, input_ids=input_ids, attention_mask=attention_mask)
            results = self.mams.generate(batch, **options)
        sequences = [sequence for result in results for sequence in result.caption]
        ids = torch.nn.utils.rnn.pad_sequence(sequences, batch_first=True, padding_value=self.config.pad_token_id)
        return (ids, [result.route for result in results]) if with_routes else ids

    members: dict[str, Any] = {"forward": forward, "generate": generate, "save_pretrained": save}
    members["accepts_loss_kwargs"] = False  # The loss is a mean, so transformers' Trainer must scale it itself.
    # transformers looks things up by a model's class name and module.
    return type(base.__name__, (base,), {**members, "__module__": base.__module__})
