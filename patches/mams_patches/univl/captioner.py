"""A UniVL model with its tokenizer, and MAMS attached to it."""

import inspect
import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from mams_core import Batch, Glance
from mams_patches.data.manifest import Clip
from mams_patches.hooks import Hooks
from mams_patches.models.beam_search import Rules, beam_search
from mams_patches.models.captioner import Captioner
from mams_patches.models.fast_layers import use_quick_layers
from mams_patches.models.precision import refusing_overflow
from mams_patches.models.text import Spelling, as_written
from mams_patches.univl import data
from mams_patches.univl.adapter import Generator, UniVLAdapter, as_batch, generator_inputs
from mams_patches.univl.fast import CachedDecoder, speed_up_encoders, use_fused_attention
from mams_patches.univl.settings import UniVLSettings


class UniVLCaptioner(Captioner):
    model: Any
    adapter: UniVLAdapter

    def __init__(self, script: dict[str, Any], model: Any, settings: UniVLSettings | None) -> None:
        """`settings` are a run's; a script that was started directly has none, and reads no clips."""
        args = model.task_config
        self.script, self.model, self.settings = script, model, settings
        self.tokenizer = script["BertTokenizer"].from_pretrained(args.bert_model, do_lower_case=args.do_lower_case)
        self.spelling = Spelling.read(Path(args.bert_model))
        self.adapter = UniVLAdapter(model, self._search)
        self.rules = Rules(beams=5, max_steps=args.max_words, end=self.tokenizer.vocab["[SEP]"])

    def train_through_mams(self, hooks: Hooks) -> None:
        def forward(original: Callable[..., Any], *inputs: Tensor, **targets: Tensor) -> Any:
            if not self.model.training or (mams := self.mams) is None:
                return original(*inputs, **targets)
            captions = {
                "caption": targets["input_caption_ids"],
                "caption_mask": targets["decoder_mask"],
                "labels": targets["output_caption_ids"],
            }
            return mams(self._read_video(self._encode, *inputs, **captions)).total

        hooks.wrap(self.model, "forward", forward)

    def load(self, clips: Sequence[Clip], *, with_captions: bool = False) -> Iterable[Sequence[Tensor]]:
        assert self.settings is not None
        args = self.model.task_config
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary)
            data.export_clips(folder, clips, self.settings, with_captions=with_captions)
            files = (folder / data.IDS, folder / data.TEXTS, folder / data.FEATURES)
            samples = self.script["Youcook_Caption_DataLoader"](
                *files, self.tokenizer, max_words=args.max_words, max_frames=args.max_frames
            )
        return DataLoader(samples, self.settings.eval_batch_size)

    def encode(self, loaded: Sequence[Tensor]) -> Batch | Glance:
        return self.encode_inputs(*self._inputs(loaded))

    def encode_inputs(self, *inputs: Tensor) -> Batch | Glance:
        """`encode`, for the arguments of upstream's `get_sequence_visual_output`."""
        return self._read_video(self._encode_for_search, *inputs)

    def loss(self, loaded: Sequence[Tensor]) -> Tensor:
        inputs = self._inputs(loaded)
        caption, mask, labels = (part.to(inputs[0].device) for part in loaded[-3:])
        loss: Tensor = self.model(*inputs, input_caption_ids=caption, decoder_mask=mask, output_caption_ids=labels)
        return loss

    def limit_search(self, beams: int | None, tokens: int) -> None:
        self.rules.beams, self.rules.max_steps = beams or self.rules.beams, min(tokens, self.rules.max_steps)

    def text(self, caption: list[int]) -> str:
        pieces = self.tokenizer.convert_ids_to_tokens(caption)
        end = next((place for place, piece in enumerate(pieces) if piece in ("[SEP]", "[PAD]")), None)
        return as_written(" ".join(pieces[:end]).replace(" ##", "").strip("#"), self.spelling)

    @torch.no_grad()
    def fix_length(self, steps: int) -> None:
        self.rules.max_steps = steps
        for generator in self.generators():
            generator.get_parameter("decoder.classifier.cls.predictions.bias")[self.rules.end] = -1e4

    def _search(self, generator: Generator, batch: Batch) -> list[list[int]]:
        if not self.fast:
            with refusing_overflow(generator.decoder.classifier):
                return upstream_search(self.script, self.tokenizer, self.rules, generator, batch)
        with Hooks() as hooks:
            use_fused_attention(hooks, generator.cross)
            use_quick_layers(hooks, generator)
            prompts = batch.slots.new_full((len(batch), 1), self.tokenizer.vocab["[CLS]"])
            return [ids[1:] for ids in beam_search(CachedDecoder(generator, batch), prompts, self.rules)]

    def _inputs(self, loaded: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """The loader's first five tensors, in the order that the model takes them."""
        device = next(self.model.parameters()).device
        ids, mask, types, features, frames = loaded[:5]
        # The features come in float64, which a Mac's GPU refuses, and which the model's first layer drops anyway.
        return tuple(part.to(device) for part in (ids, types, mask, features.float(), frames))

    def _read_video(self, encode: Callable[..., Batch], *inputs: Tensor, **captions: Tensor) -> Batch | Glance:
        """Every frame through `encode`, or the features themselves as a glance. Each input is [B, 1, ...]."""
        if self.mams is None or not self.mams.config.glances:
            return encode(*inputs, **captions)
        *text, features, mask = (part[:, 0] for part in inputs)

        def encode_chosen(rows: Tensor, slots: Tensor) -> Batch:
            video = (part[rows[:, None], slots] for part in (features, mask))
            return encode(*(part[rows] for part in text), *video, **{key: ids[rows] for key, ids in captions.items()})

        return Glance(features, mask.bool(), encode_chosen)

    def _encode_for_search(self, *inputs: Tensor) -> Batch:
        with Hooks() as hooks:
            if self.fast:
                speed_up_encoders(hooks, self.model)
            return self._encode(*inputs)

    def _encode(self, *inputs: Tensor, **captions: Tensor) -> Batch:
        # The class's, because the script's evaluation has put off the model's own call under a glance.
        text, video = type(self.model).get_sequence_visual_output(self.model, *inputs)
        return as_batch(text, video, text_mask=inputs[2], video_mask=inputs[4], **captions)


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
