"""Adding MAMS to a `GitForCausalLM` that the user already has."""

import inspect
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import GitForCausalLM

from mams_core import Batch, Glance, MamsConfig, without_dropout
from mams_patches.attached import model as attached
from mams_patches.attached.folder import load_large, read_config, restore
from mams_patches.attached.trainer import join_calling_trainer
from mams_patches.errors import UserError
from mams_patches.git.adapter import GitAdapter, read_video
from mams_patches.git.building import fill_temporal_embeddings, require_finite

_POSITIONAL = list(inspect.signature(GitForCausalLM.forward).parameters)[1:-1]
_TEXT = ("input_ids", "inputs_embeds", "attention_mask", "position_ids", "labels", "shift_labels")


def attach(model: Any, config: MamsConfig | None = None, *, seed: int = 0) -> Any:
    """Add MAMS to `model` in place, and return it. Do this before building the optimiser.

    From then on, a call with `labels` gives MAMS's loss, and `generate` routes each video.
    Temporal embeddings that `from_pretrained` left unset get their published values.
    """
    inner = attached.check_attachable(model, GitForCausalLM)
    if not inner.config.num_image_with_embedding:
        raise UserError("this GIT model reads single images; load it with num_image_with_embedding=FRAMES")
    fill_temporal_embeddings(inner)
    require_finite(inner.state_dict(), "this model")
    return attached.attach(model, GitAdapter(inner), _GitWithMams, config or MamsConfig(), seed)


def calibrate(model: Any, videos: Iterable[Tensor]) -> None:
    """Set the thresholds for routing by share, from batches [B, T, 3, H, W] of a few hundred training videos."""
    attached.calibrate(model, ({"pixel_values": pixels} for pixels in videos))


def load(folder: str | os.PathLike[str], *, base: str | os.PathLike[str] | None = None, **options: Any) -> Any:
    """Read what `save` wrote. `options` go to `from_pretrained`; `base` is where a PEFT adapter's model is."""
    config, settings = read_config(Path(folder))
    options = options if "config" in options else settings | options
    model = attach(load_large(GitForCausalLM, Path(folder), base, **options), config)
    restore(model, Path(folder))
    return model


class _GitWithMams(attached.WithMams):
    def read_videos(self: Any, inputs: Mapping[str, Any], **extras: Tensor) -> Batch | Glance:
        frames, pixels = self.config.num_image_with_embedding, inputs.get("pixel_values")
        if pixels is None or pixels.ndim != 5 or pixels.shape[1] != frames:
            found = None if pixels is None else list(pixels.shape)
            raise UserError(f"pixel_values must be [videos, {frames} frames, channels, height, width], not {found}")
        return read_video(self, pixels.to(self.device), bool(inputs.get("interpolate_pos_encoding")), **extras)

    def save_mams_settings(self: Any, folder: Path) -> dict[str, Any]:
        """An adapter's model may have been made for other frames, or for images."""
        return {"num_image_with_embedding": self.config.num_image_with_embedding}

    def forward(self: Any, *args: Any, **options: Any) -> Any:
        inputs = dict(zip(_POSITIONAL, args, strict=False), **options)
        if self.training or inputs.get("labels") is not None:
            join_calling_trainer(self)
        if inputs.get("labels") is None:
            plain: Any = super()
            return plain.forward(*args, **options)
        text = {name: value for name in _TEXT if (value := inputs.pop(name, None)) is not None}
        if ("input_ids" in text) == ("inputs_embeds" in text):
            raise UserError("give either input_ids or inputs_embeds beside labels")
        text.setdefault("attention_mask", torch.ones_like(text["labels"]))
        if "position_ids" in text:
            text["position_ids"] = text["position_ids"].expand_as(text["labels"])
        videos = {name: inputs.pop(name, None) for name in ("pixel_values", "interpolate_pos_encoding")}
        losses = self.mams(self.read_videos(videos, **text))
        if not isinstance(last := inputs.get("logits_to_keep"), Tensor):  # A tensor counts the video's places too.
            last = inputs.pop("logits_to_keep", 0)
        logits = torch.stack(losses.outputs)[:, -last if isinstance(last, int) else 0 :]
        return attached.loss_output(self, losses.total, logits, text.get("shift_labels", text["labels"][:, 1:]), inputs)

    @torch.no_grad()
    def generate(self: Any, pixel_values: Any = None, *, return_routes: bool = False, **options: Any) -> Any:
        if options.get("return_dict_in_generate"):
            raise UserError("return_dict_in_generate cannot merge two modules' outputs; use return_routes=True")
        prompt = {
            name: each for name in ("input_ids", "attention_mask") if (each := options.pop(name, None)) is not None
        }
        with without_dropout(self):
            batch = self.read_videos({**options, "pixel_values": pixel_values}, **prompt)
            results = self.mams.generate(batch, **options)
        sequences = [sequence for result in results for sequence in result.caption]
        return attached.generated_ids(sequences, self.config.pad_token_id, results, return_routes)
