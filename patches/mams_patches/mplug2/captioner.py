"""An mPLUG-2 model with its tokenizer, and MAMS attached to it."""

import copy
import importlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mams_core import Batch, Glance
from mams_patches.data.manifest import Clip
from mams_patches.data.prefetch import read_in_batches
from mams_patches.errors import UserError
from mams_patches.hooks import Hooks
from mams_patches.models.beam_search import beam_search
from mams_patches.models.captioner import Captioner
from mams_patches.models.fast_layers import use_quick_layers
from mams_patches.models.glance import glance_at_frames
from mams_patches.models.precision import refusing_overflow
from mams_patches.models.text import Spelling, as_written
from mams_patches.mplug2 import data
from mams_patches.mplug2.adapter import MEMORY, Generator, MPlug2Adapter
from mams_patches.mplug2.fast import CachedDecoder, PenalisedRules, keep_one_layout
from mams_patches.mplug2.settings import MPlug2Settings, Switches

Loaded = Sequence[Any]
"""Videos [B, 3, T, H, W], and for training their captions."""


class MPlug2Captioner(Captioner):
    model: Any
    adapter: MPlug2Adapter

    def __init__(
        self, model: Any, config: Mapping[str, Any], switches: Switches, read: Callable[[Clip], np.ndarray] | None
    ) -> None:
        """`read` is a run's; a script that was started directly has none, and reads no clips."""
        if config["max_length"] <= model.prompt_length:
            raise UserError(f"max_length must be above {model.prompt_length}, because the prompt counts towards it")
        self.model, self.config, self.switches, self.read = model, config, switches, read
        self.adapter = MPlug2Adapter(model, self._search, probe_with_caption=switches.probe_text == "caption")
        self.spelling = Spelling.read(Path(config["text_encoder"]))
        self.training_prompt = model.prompt + (" " if switches.fix_prompt and model.prompt else "")

    def take_over_forward(self, hooks: Hooks) -> None:
        def forward(original: Callable[..., Any], videos: Tensor, answer: Any = None, **options: Any) -> Any:
            mams = self.mams
            if options["train"]:
                if mams is None:
                    return original(videos, answer, **options)
                captions = {"caption": answer.input_ids, "caption_mask": answer.attention_mask}
                return mams(self._read_video(videos, self._encode, **captions)).total
            if mams is None and not self.fast and not self.switches.fix_prompt:
                return original(videos, answer, **options)
            if mams is None:
                found = self._search(self.adapter.large, self._encode_for_search(videos))
            else:
                found = [each.caption for each in mams.generate(self.encode([videos]))]
            return [[torch.tensor(ids)] for ids in found], [None] * len(found)  # The script reads no scores.

        hooks.wrap(self.model, "forward", forward)

    def load(self, clips: Sequence[Clip], *, with_captions: bool = False) -> Iterator[Loaded]:
        read, settings = self.read, self.switches
        assert read is not None and isinstance(settings, MPlug2Settings)
        transform, size = data.test_transform(self.config), self.config["batch_size_test"]
        clean = importlib.import_module("dataset.utils").pre_caption
        samples = [(clip, caption) for clip in clips for caption in (clip.captions if with_captions else [""])]

        def prepared(sample: tuple[Clip, str]) -> tuple[Tensor, str]:
            return transform(torch.from_numpy(read(sample[0]))), clean(sample[1], self.config["max_length"])

        for batch in read_in_batches(prepared, samples, size, settings.workers):
            videos, captions = zip(*batch, strict=True)
            yield torch.stack(videos), list(captions)

    def encode(self, loaded: Loaded) -> Batch | Glance:
        return self._read_video(loaded[0], self._encode_for_search)

    def loss(self, loaded: Loaded) -> Tensor:
        videos, captions = loaded
        texts = [f"{self.training_prompt}{caption}{self.config['eos']}" for caption in captions]
        limit, device = self.config["max_length"], next(self.model.parameters()).device
        answer = self.model.tokenizer(texts, padding=True, truncation=True, max_length=limit, return_tensors="pt")
        loss: Tensor = self.model(videos.to(device), answer.to(device), train=True)
        return loss

    def limit_search(self, beams: int | None, tokens: int) -> None:
        searcher = self.model.beam_generator
        searcher.beam_size = beams or searcher.beam_size
        written_prompt = 0 if self.switches.fix_prompt else self.model.prompt_length - 1
        searcher.max_length = min(tokens + written_prompt, searcher.max_length)

    def text(self, caption: list[int]) -> str:
        sentence = re.sub(r"\[(CLS|SEP|PAD)\]", "", self.model.tokenizer.decode(caption))
        return as_written(sentence.rpartition(self.model.prompt)[2] if self.model.prompt else sentence, self.spelling)

    def fix_length(self, steps: int) -> None:
        self.model.beam_generator.min_length = self.model.beam_generator.max_length = steps

    def _read_video(self, videos: Tensor, encode: Callable[..., Batch], **captions: Tensor) -> Batch | Glance:
        """Every frame through `encode`, or only a glance at them."""
        if self.mams is None or not self.mams.config.glances:
            return encode(videos, **captions)

        def encode_chosen(rows: Tensor, frames: Tensor) -> Batch:
            return encode(frames.transpose(1, 2), **{name: part[rows] for name, part in captions.items()})

        pixels = videos.to(next(self.model.parameters()).device).transpose(1, 2)
        return glance_at_frames(pixels, self.adapter.frames_per_slot, encode_chosen)

    def _encode_for_search(self, videos: Tensor) -> Batch:
        with Hooks() as hooks:
            if self.fast and not torch.is_grad_enabled():
                keep_one_layout(hooks, self.model.visual_encoder.visual)
            batch = self._encode(videos)
        if batch.tokens.shape[1] < self.adapter.slots and self.generators()[0] is not self.adapter.large:
            return batch  # A copy of the generator makes its own memory.
        return replace(batch, extras={**batch.extras, MEMORY: self._memory(self.adapter.large, batch)})

    def _memory(self, generator: Generator, batch: Batch) -> Tensor:
        with Hooks() as hooks:
            if self.fast:
                use_quick_layers(hooks, generator.text_encoder)
            return generator.memory(batch, fused=self.fast)

    def _encode(self, videos: Tensor, **captions: Tensor) -> Batch:
        model = self.model
        tokens = model.visual_encoder.visual(videos.to(next(model.parameters())))
        if model.large:
            tokens = model.dropout(model.visn_layer_norm(model.visn_fc(tokens)))
        slots = -(-videos.shape[2] // self.adapter.frames_per_slot)
        return Batch.of(tokens[:, 1:].unflatten(1, (slots, -1)), cls=tokens[:, :1], **captions)

    @torch.no_grad()
    def _search(self, generator: Generator, batch: Batch) -> list[list[int]]:
        memory = batch.extras.get(MEMORY) if generator is self.adapter.large else None
        if memory is None or memory.shape[1] != 1 + batch.tokens.shape[1:3].numel():  # Frames were dropped since.
            memory = self._memory(generator, batch)
        prompts = self.adapter.prompts(batch)[:, : None if self.switches.fix_prompt else 1]
        searcher = self.model.beam_generator
        if not self.fast:
            with refusing_overflow(generator.text_decoder.cls):
                return upstream_search(searcher, generator.text_decoder, memory, prompts)
        with Hooks() as hooks:
            use_quick_layers(hooks, generator.text_decoder)
            return beam_search(CachedDecoder(generator.text_decoder, memory), prompts, PenalisedRules(searcher))


def upstream_search(searcher: Any, decoder: Any, memory: Tensor, prompts: Tensor) -> list[list[int]]:
    """Upstream's own search on any generator. `searcher` is the model's `beam_generator`."""
    searcher = copy.copy(searcher)
    searcher.model = decoder
    inputs = [memory.contiguous(), prompts.new_ones(memory.shape[:2]), prompts.contiguous()]
    return [best.tolist() for (best,) in searcher.translate_batch(inputs)[0]]
