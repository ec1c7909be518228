"""A SwinBERT model with its tokenizer, and the way from its `forward` into MAMS and the fast path."""

import functools
import importlib
import tempfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from mams_core import Batch, Glance
from mams_patches.data.manifest import Clip
from mams_patches.data.prefetch import read_in_batches
from mams_patches.hooks import Hooks
from mams_patches.models.beam_search import beam_search
from mams_patches.models.captioner import Captioner
from mams_patches.models.fast_layers import use_quick_layers
from mams_patches.models.glance import glance_at_frames
from mams_patches.models.precision import refusing_overflow
from mams_patches.models.text import Spelling, as_written
from mams_patches.swinbert import compat, data
from mams_patches.swinbert.adapter import Caption, SwinBertAdapter, generator_inputs
from mams_patches.swinbert.data import channels_first
from mams_patches.swinbert.fast_decoder import BeamRules, CachedDecoder, Greedy
from mams_patches.swinbert.fast_encoder import encode_by_windows
from mams_patches.swinbert.settings import FRAMES_PER_SLOT

# The model's names for the tensors of a sample, in the loader's order. Only training has the last.
_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "img_feats", "masked_pos", "masked_ids")
_SEARCH_ARGUMENTS = (
    *("num_beams", "num_keep_best", "num_return_sequences", "length_penalty", "repetition_penalty"),
    *("temperature", "top_k", "top_p", "add_od_labels"),
)


class SwinBertCaptioner(Captioner):
    model: Any
    adapter: SwinBertAdapter
    read: Callable[[Clip], np.ndarray]
    """Set for a run. A script that was started directly reads no clips."""

    def __init__(self, hooks: Hooks, model: Any, tokenizer: Any, args: Any) -> None:
        self.model, self.tokenizer, self.args = model, tokenizer, args
        self.spelling = Spelling.read(Path(args.tokenizer_name or args.model_name_or_path))
        self.adapter = SwinBertAdapter(model, args.max_num_frames, self._search)
        self.start, self.end, self.padding, self.mask = tokenizer.convert_tokens_to_ids(
            [tokenizer.cls_token, tokenizer.sep_token, tokenizer.pad_token, tokenizer.mask_token]
        )
        self._upstream_forward = model.forward
        hooks.replace(model, "forward", self._forward)

    def load(self, clips: Sequence[Clip], *, with_captions: bool = False) -> Iterable[Sequence[Tensor]]:
        with tempfile.TemporaryDirectory() as temporary:
            data.export_clips(Path(temporary), [replace(clips[0], captions=("",))])
            upstream = self.data_set(str(Path(temporary, data.DATA_SET)), for_training=with_captions)

        def sample(clip: Clip) -> Any:
            pixels = upstream.apply_augmentations(channels_first(self.read(clip)))
            return upstream.tensorizer.tensorize_example_e2e(clip.captions[0] if with_captions else "", pixels)

        workers = 0 if with_captions else self.args.num_workers  # Training samples draw from shared generators.
        return map(default_collate, read_in_batches(sample, clips, self.args.per_gpu_eval_batch_size, workers))

    def data_set(self, yaml_file: str, *, for_training: bool) -> Any:
        loaders = importlib.import_module("src.datasets.vl_dataloader")
        return loaders.build_dataset(self.args, yaml_file, self.tokenizer, is_train=for_training)

    def encode(self, loaded: Sequence[Tensor]) -> Batch | Glance:
        return self._read_video(self._inputs(loaded), [], fused=self.fast and not torch.is_grad_enabled())

    def loss(self, loaded: Sequence[Tensor]) -> Tensor:
        outputs = self.model(**self._inputs(loaded))
        loss: Tensor = outputs[0]
        return loss + self.args.loss_sparse_w * outputs[-1] if self.model.learn_mask_enabled else loss

    def limit_search(self, beams: int | None, tokens: int) -> None:
        self.args.num_beams = beams or self.args.num_beams
        self.args.max_gen_length = min(tokens + 2, self.args.max_gen_length)  # It counts the start and the end.

    def text(self, caption: Caption) -> str:
        return as_written(self.tokenizer.decode(caption.ids[0], skip_special_tokens=True), self.spelling)

    @torch.no_grad()
    def fix_length(self, steps: int) -> None:
        """Call it before `load`, which makes room for the caption."""
        self.args.max_gen_length = steps + 1
        for generator in self.generators():
            generator.get_parameter("cls.predictions.bias")[self.end] = -1e4

    def _inputs(self, loaded: Sequence[Tensor]) -> dict[str, Tensor]:
        return {name: part.to(self.model.fc.weight.device) for name, part in zip(_INPUTS, loaded, strict=False)}

    def _forward(self, **inputs: Any) -> tuple[Any, ...]:
        """What upstream's model returns: the loss and the logits, or captions and scores; then any sparsity loss."""
        mams, decodes = self.mams, inputs.get("is_decode", False)
        if mams is None and not (decodes and self.fast):
            with Hooks() as hooks:
                compat.keep_on_device(hooks, inputs["img_feats"].device)
                return tuple(self._upstream_forward(**inputs))
        tensors = {name: inputs.pop(name) for name in _INPUTS if name in inputs}
        sparsity: list[Tensor] = []
        batch = self._read_video(tensors, sparsity, fused=decodes and self.fast and not torch.is_grad_enabled())
        if not decodes:
            assert mams is not None
            losses = mams(batch)
            return (losses.total, torch.cat(losses.outputs), *sparsity)
        if mams is None:
            assert isinstance(batch, Batch)
            captions = self._search(self.adapter.large, batch, **inputs)
        else:
            captions = [each.caption for each in mams.generate(batch, **inputs)]
        ids = torch.tensor([row for caption in captions for row in caption.ids], device=batch.valid.device)
        scores = torch.tensor([value for caption in captions for value in caption.log_probabilities], device=ids.device)
        return (ids.unflatten(0, (len(batch), -1)), scores.view(len(batch), -1), *sparsity)

    def _read_video(self, inputs: dict[str, Tensor], sparsity: list[Tensor], *, fused: bool) -> Batch | Glance:
        """Every frame encoded, or only a glance at them. Either way `sparsity` is filled once Swin has run."""
        if self.mams is None or not self.mams.config.glances:
            return self._encode(inputs, sparsity, fused=fused)

        def encode(rows: Tensor, frames: Tensor) -> Batch:
            text = {name: part[rows] for name, part in inputs.items() if name != "img_feats"}
            return self._encode(text | {"img_feats": frames}, sparsity, fused=fused)

        return glance_at_frames(inputs["img_feats"], FRAMES_PER_SLOT, encode)

    def _encode(self, inputs: dict[str, Tensor], sparsity: list[Tensor], *, fused: bool) -> Batch:
        """Upstream's forward as far as BERT. If there is a mask, `sparsity` gets its loss, which no video changes."""
        with Hooks() as hooks:
            compat.keep_on_device(hooks, inputs["img_feats"].device)
            hooks.replace(self.adapter.large, "forward", lambda **given: (given,))
            # torch's FLOP counter fails on a module that is given a view of a parameter under no_grad.
            hooks.set(vars(self.model), "sigmoid", torch.sigmoid)
            if fused:
                encode_by_windows(hooks, self.model.swin.backbone)
            given, *sparsity[:] = self._upstream_forward(**inputs)
        slots = inputs["img_feats"].shape[1] // FRAMES_PER_SLOT
        return Batch.of(given.pop("img_feats").unflatten(1, (slots, -1)), **given)

    def _search(self, generator: Any, batch: Batch, **given: Any) -> list[Caption]:
        """`given` are the arguments of upstream's `generate`, which the scripts pass and a run does not."""
        options = given or self._search_options()
        is_plain = all(options[name] == 1 for name in ("num_keep_best", "num_return_sequences", "repetition_penalty"))
        if self.fast and is_plain and not options["add_od_labels"] and not options["do_sample"]:
            return self._cached_search(generator, batch, options)
        with refusing_overflow(generator.cls):
            ids, scores = generator(**generator_inputs(batch), **options)
        per_video = ids.view(len(batch), -1, ids.shape[-1]).tolist(), scores.view(len(batch), -1).tolist()
        return [Caption(*pair) for pair in zip(*per_video, strict=True)]

    def _cached_search(self, generator: Any, batch: Batch, options: dict[str, Any]) -> list[Caption]:
        length, beams = options["max_length"], options["num_beams"]
        rules: Greedy | BeamRules = Greedy(length - 1, self.end)
        if beams > 1:
            hypotheses = importlib.import_module("src.layers.bert.modeling_utils").BeamHypotheses
            new = functools.partial(hypotheses, 1, length, options["length_penalty"], early_stopping=False)
            rules = BeamRules(beams, length - 1, self.end, new)
        prompts = batch.slots.new_full((len(batch), 1), self.start)
        with Hooks() as hooks:
            use_quick_layers(hooks, generator)
            found = beam_search(CachedDecoder(generator, batch, self.mask), prompts, rules)
        return [
            Caption([ids + [self.padding] * (length - len(ids))], [rules.log_probabilities[video]])
            for video, ids in enumerate(found)
        ]

    def _search_options(self) -> dict[str, Any]:
        tokens = dict(bos_token_id=self.start, eos_token_ids=[self.end], pad_token_id=self.padding)
        return {
            **{name: self.args[name] for name in _SEARCH_ARGUMENTS},
            **dict(tokens, mask_token_id=self.mask, is_decode=True, do_sample=False),
            "max_length": self.args.max_gen_length,
            "od_labels_start_posid": self.args.max_seq_a_length,
        }
