"""Attaching, loading and removing MAMS, and what the model does while it has it."""

import functools
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import SmolVLMForConditionalGeneration

from mams_core import Batch, Glance, MamsConfig, without_dropout
from mams_patches.attached import model as attached
from mams_patches.attached.folder import load_large, read_config, restore
from mams_patches.attached.parts import require_mams
from mams_patches.attached.trainer import join_calling_trainer
from mams_patches.errors import UserError
from mams_patches.hooks import Hooks
from mams_patches.models.glance import DINO, SIDE, load_glance
from mams_patches.models.hub import model_folder
from mams_patches.models.options import Wording
from mams_patches.smolvlm.adapter import BEAMS, FRAMES, MAX_TOKENS, SmolVlmAdapter
from mams_patches.smolvlm.api.collator import COLUMNS
from mams_patches.smolvlm.encoder import FrameEncoder, processor_settings
from mams_patches.smolvlm.prompt import COUNTS, QUESTIONS, Prompter
from mams_patches.smolvlm.videos import encoded, glanced

Source = str | os.PathLike[str]
_NEEDED_FILES = ("tokenizer.json", "*processor_config.json")
_PROCESSOR_FILES = (*_NEEDED_FILES, "tokenizer_config.json", "special_tokens_map.json", "chat_template.*")


def attach(
    model: Any,
    config: MamsConfig | None = None,
    *,
    seed: int = 0,
    frames: int = FRAMES,
    prompt: str = QUESTIONS["brief"],
    glance: Source = DINO,
    processor: Source | None = None,
) -> Any:
    """Add MAMS to `model` in place, and return it. Do this before building the optimiser.

    From then on, a batch from `Collator` gives MAMS's loss, and `generate` routes each of its videos.
    `processor` is the folder or hub name of the tokenizer and the image settings, if it is not the model's own.
    """
    inner = attached.check_attachable(model, SmolVLMForConditionalGeneration)
    config = config or MamsConfig(similarity="cosine")
    if type(frames) is not int or not 2 <= frames <= len(COUNTS):
        raise UserError(f"frames must be a whole number from 2 to {len(COUNTS)}, not {frames!r}")
    if not (source := processor or inner.name_or_path):
        raise UserError("this model was not read from a folder; give the folder of its tokenizer as processor")
    adapter = _Adapter(inner, model_folder(str(source), _NEEDED_FILES, "processor"), frames, prompt, str(glance))
    if config.glances:
        blank = torch.zeros(1, SIDE, SIDE, 3, dtype=torch.uint8)
        adapter.glance_width = _glance(adapter.glance, inner.device)(blank).shape[-1]
    attached.attach(model, adapter, _SmolVlmWithMams, config, seed)
    adapter.add_encoder(inner)
    return model


def remove(model: Any) -> Any:
    """Take MAMS off `model` in place, and return it. What training did to the large module stays."""
    if isinstance(adapter := require_mams(model).adapter, _Adapter):
        del adapter.encoder.vision.embeddings._forward_hooks[adapter.encoder_hook]
    return attached.remove(model)


def load(folder: Source, *, base: Source | None = None, glance: Source | None = None, **options: Any) -> Any:
    """Read what `save` wrote. `options` go to `from_pretrained`; `base` is where a PEFT adapter's model is."""
    config, settings = read_config(Path(folder))
    model = load_large(SmolVLMForConditionalGeneration, Path(folder), base, **options)
    if glance is not None:
        settings["glance"] = glance
    attach(model, config, processor=folder, **settings)
    restore(model, Path(folder))
    return model


class _Adapter(SmolVlmAdapter):
    """Also holds the way from a frame to its tokens, and the files that a saved folder needs."""

    def __init__(self, model: Any, folder: Path, frames: int, prompt: str, glance: str) -> None:
        super().__init__(model, Prompter(folder), frames)
        # `full` writes on to the end that the model has learnt.
        self.wording = Wording("full", prompt, MAX_TOKENS["brief"], BEAMS["brief"])
        self.glance = str(Path(glance).resolve()) if Path(glance).is_dir() else glance
        self.processor = processor_settings(folder)
        self.files = {path.name: path.read_bytes() for pattern in _PROCESSOR_FILES for path in folder.glob(pattern)}

    def add_encoder(self, model: Any) -> None:
        self.encoder = FrameEncoder(model, self.processor, int8=False)
        self.encoder_hook = next(reversed(self.encoder.vision.embeddings._forward_hooks))


class _SmolVlmWithMams(attached.WithMams):
    mams_columns = COLUMNS

    def read_videos(self: Any, inputs: Mapping[str, Any], **extras: Tensor) -> Batch | Glance:
        if (videos := inputs.get("videos")) is None:
            raise UserError("MAMS chooses the frames and writes the prompt; make the batch with smolvlm.Collator")
        adapter, extras = self.mams.adapter, {name: value.to(self.device) for name, value in extras.items()}
        if self.mams.config.glances:
            return glanced(videos, _glance(adapter.glance, self.device), adapter.encoder, self.device, None, **extras)
        slots = torch.arange(adapter.slots, device=self.device).expand(len(videos), -1)
        return encoded(videos, adapter.encoder, slots, None, **extras)

    def find_mams_parts(self: Any) -> None:
        attached.WithMams.find_mams_parts(self)
        encoder = self.mams.adapter.encoder
        encoder.vision, encoder.connector = self.model.vision_model, self.model.connector

    def save_mams_settings(self: Any, folder: Path) -> dict[str, Any]:
        adapter = self.mams.adapter
        for name in (name for name in adapter.files if not (folder / name).exists()):
            (folder / name).write_bytes(adapter.files[name])
        return {"frames": adapter.slots, "prompt": adapter.question, "glance": adapter.glance}

    def forward(self: Any, *args: Any, **options: Any) -> Any:
        videos, labels = options.pop("videos", None), options.pop("labels", None)
        if videos is None and labels is None:
            plain: Any = super()
            return plain.forward(*args, **options)
        join_calling_trainer(self)
        if labels is None:
            raise UserError("these videos have no captions, so there is no loss; to caption them, use generate")
        text = {"labels": labels, "place": options.pop("place", labels)}
        return attached.loss_output(
            self, self.mams(self.read_videos({"videos": videos}, **text)).total, None, labels, options
        )

    @torch.no_grad()
    def generate(self: Any, *args: Any, videos: Any = None, return_routes: bool = False, **options: Any) -> Any:
        if videos is None and not return_routes:
            plain: Any = super()
            return plain.generate(*args, **options)
        longest = options.pop("max_length", None)  # `Seq2SeqTrainer`'s. The result holds no prompt, so it is the same.
        for name in sorted(options.keys() - {"max_new_tokens", "num_beams", "labels", "place", "synced_gpus"}):
            raise UserError(f"generate takes max_new_tokens, num_beams and return_routes with videos, not {name}")
        adapter = self.mams.adapter
        search = {"max_tokens": options.get("max_new_tokens", longest), "beams": options.get("num_beams")}
        with Hooks() as hooks, without_dropout(self):
            hooks.replace(
                adapter, "wording", replace(adapter.wording, **{k: v for k, v in search.items() if v is not None})
            )
            results = self.mams.generate(self.read_videos({"videos": videos}))
        sequences = [torch.tensor(result.caption, device=self.device) for result in results]
        return attached.generated_ids(sequences, adapter.prompter.end, results, return_routes)


@functools.cache
def _glance(source: str, device: torch.device) -> Callable[[Tensor], Tensor]:
    """It is no part of the model, so it is neither trained nor saved, and stays in fp32."""
    with torch.random.fork_rng(devices=[]):
        look = load_glance(source, device)
    return torch.no_grad()(torch.autocast(device.type, enabled=False)(look.__call__))
