"""Wrappers for the functions of `main_task_caption.py`. Each is named after the one that it wraps."""

import argparse
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mams_core import Glance
from mams_patches.errors import UserError
from mams_patches.hooks import Hooks
from mams_patches.models.calibration import calibrate, calibration_is_due
from mams_patches.models.captioner import attach_mams
from mams_patches.models.weights import MAMS_PREFIX, account_for, read_weights, restore_mams
from mams_patches.training.engines.native import autocast
from mams_patches.training.settings import CALIBRATION_CLIPS
from mams_patches.training.trainer import trainer_in_charge
from mams_patches.univl import compat
from mams_patches.univl.adapter import as_batch
from mams_patches.univl.assets import PARTS, bert_folder
from mams_patches.univl.captioner import UniVLCaptioner
from mams_patches.univl.settings import UniVLSettings
from mams_patches.upstream import flags
from mams_patches.upstream.saved import write_sidecar
from mams_patches.upstream.script import Original, run_main

_CLIP = 1.0  # the norm that upstream's loop clips to
PRETRAINING_HEADS = ("cls.*", "cls_visual.*")
_NOT_IN_STAGE_ONE = ("cross.*", "decoder.*", "similarity_dense.*")


class _FinishedBeam:
    """What `collect_hypothesis_and_scores` asks of a `Beam`, for a search that is over."""

    def __init__(self, ids: list[int]) -> None:
        self.ids = ids

    def sort_scores(self) -> tuple[list[float], list[int]]:
        return [0.0], [0]

    def get_hypothesis(self, rank: int) -> list[int]:
        return self.ids


class ScriptHooks:
    captioner: UniVLCaptioner
    """Of the model that the script built last."""

    def __init__(self, hooks: Hooks, script: dict[str, Any]) -> None:
        self.hooks, self.script = hooks, script
        self.training_samples: Any = None
        self.glance: Glance | None = None
        managed = trainer_in_charge.get() is not None
        compat.count_ranks_as_gpus(hooks, script, always=managed)
        hooks.wrap(script, "main", run_main)
        for name in ("get_args", "prep_optimizer", "save_model", "load_model", "eval_epoch", "beam_decode_step"):
            hooks.wrap(script, name, getattr(self, name))
        hooks.wrap(script, "init_model", self.init_model)
        hooks.wrap(script["UniVL"], "init_preweight", self.init_preweight)
        for loaders in script["DATALOADER_DICT"].values():
            hooks.wrap(loaders, "train", self.dataloader_train)
        if managed:  # `mams train` saves and validates by itself, and never on the split that it reports.
            for name in ("save_model", "load_model", "eval_epoch"):
                hooks.replace(script, name, lambda *args, **kwargs: 0)

    def attach(self, model: Any, state: Mapping[str, Tensor] | None, source: str | None) -> None:
        """Called once upstream has built `model` and loaded what it could of `state`."""
        args = self.args
        if state is not None:
            may_lack = _NOT_IN_STAGE_ONE if args.do_train else ()
            account_for(model, state, source, may_lack=may_lack, may_add=PRETRAINING_HEADS, mams_apart=True)
        settings = self.trainer.settings if isinstance(self.trainer.settings, UniVLSettings) else None
        self.captioner = UniVLCaptioner(self.script, model, settings)
        self.captioner.fast = args.mams_decoder == "fast"
        mams = attach_mams(model, self.captioner.adapter, self.config, args.seed)
        if state is not None:
            restore_mams(mams, state, source, from_baseline=args.do_train or args.mams_from_baseline)
        if mams is not None:
            self.captioner.train_through_mams(self.hooks)

    def get_args(self, original: Original, *description: str) -> argparse.Namespace:
        self.args = args = original(*description)
        self.config = flags.config_from(args)
        if not args.stage_two or args.do_pretrain:
            raise UserError("captioning needs --stage_two and no --do_pretrain; UniVL otherwise captions nothing")
        if args.init_model and not Path(args.init_model).is_file():
            raise UserError(f"--init_model {args.init_model} is not a file")
        logs = Path(args.output_dir) / "tensorboard"
        self.trainer = flags.trainer_for(args, logs, args.gradient_accumulation_steps, args.epochs)
        modules = Path(self.script["__file__"]).resolve().parent / "modules"
        args.bert_model = bert_folder(args.bert_model, modules, with_weights=not args.init_model)
        namespace: argparse.Namespace = args
        return namespace

    def init_model(self, original: Original, args: Any, *rest: Any) -> Any:
        with Hooks() as hooks:
            if args.init_model:
                state = read_weights(Path(args.init_model))
                hooks.replace(torch, "load", lambda path, map_location: state)
            return original(args, *rest)

    def init_preweight(self, original: Original, model: Any, state: dict[str, Tensor], **options: Any) -> Any:
        """Upstream would list MAMS's tensors as unused. It renames others in `state` itself, which `attach` needs."""
        ours = {name: state.pop(name) for name in list(state) if name.startswith(MAMS_PREFIX)}
        model = original(model, state, **options)
        state.update(ours)
        return model

    def dataloader_train(self, original: Original, *args: Any) -> tuple[Any, int, Any]:
        loader, length, sampler = original(*args)
        self.training_samples = loader.dataset
        return self.trainer.watch(loader), length, sampler

    def prep_optimizer(
        self, original: Original, args: Any, model: Any, updates: float, *rest: Any, **rates: Any
    ) -> Any:
        if self.trainer.keeps_run:
            updates = self.trainer.total_updates  # Upstream's count is too high when it accumulates.
        with Hooks() as hooks:
            hooks.replace(torch.nn.parallel, "DistributedDataParallel", lambda model, **options: model)
            optimizer, schedule, _ = original(args, model, updates, *rest, **rates)
        engaged_model, engaged_optimizer = self.trainer.engage(self.captioner, optimizer, _CLIP)
        return engaged_optimizer, schedule, engaged_model

    def save_model(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        self._calibrate()
        file = original(*args, **kwargs)
        configs = {part: getattr(self.captioner.model, f"{part}_config").to_dict() for part in PARTS}
        write_sidecar(Path(file), self.config, vars(self.args), configs, self.captioner.tokenizer.vocab)
        return file

    def load_model(self, original: Original, epoch: int, *args: Any, model_file: str | None = None) -> Any:
        """Upstream has no best file after one epoch, or while BLEU-4 is 0. The last one serves then."""
        return original(epoch if model_file else self.args.epochs - 1, *args, model_file=model_file)

    def eval_epoch(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        self._calibrate()
        with autocast(self.trainer.settings.precision), Hooks() as hooks:
            if self.config is not None and self.config.glances:
                hooks.replace(self.captioner.model, "get_sequence_visual_output", self._only_glance)
            return original(*args, **kwargs)

    def beam_decode_step(self, original: Original, decoder: Any, beams: list[Any], *rest: Any) -> Any:
        """Routes each clip once, at the first step, and finishes all the searches there."""
        mams, adapter = self.captioner.mams, self.captioner.adapter
        if mams is None and not self.captioner.fast:
            return original(decoder, beams, *rest)
        _, _, beam_count, _, repeated = rest
        text, video, _, text_mask, video_mask = (part[::beam_count] for part in repeated)
        batch = as_batch(text, video, text_mask, video_mask)
        if mams is None:
            captions = adapter.generate(adapter.large, batch)
        else:
            captions = [each.caption for each in mams.generate(batch if self.glance is None else self.glance)]
        beams[:] = map(_FinishedBeam, captions)
        return []

    def _only_glance(self, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        """The encoders wait until `beam_decode_step` has routed. The loop gets zeros of the lengths that it reads."""
        glance = self.captioner.encode_inputs(*inputs)
        assert isinstance(glance, Glance)
        self.glance = glance
        text, video = (glance.embeddings.new_zeros(len(glance), mask.shape[-1], 1) for mask in inputs[2::2])
        return text, video

    def _calibrate(self) -> None:
        """Only the first rank saves and evaluates."""
        if not calibration_is_due(self.captioner, for_saving=self.args.do_train):
            return
        with self.trainer.between_steps():
            if self.training_samples is None:
                self.script["DATALOADER_DICT"][self.args.datatype]["train"](self.args, self.captioner.tokenizer)
            samples, size = self.training_samples, self.args.batch_size_val
            calibrate(self.captioner, samples, CALIBRATION_CLIPS, alone=True, batch_size=size)
