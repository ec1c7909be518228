"""Wrappers for the functions of upstream's two scripts. Each is named after the one that it wraps."""

import importlib
import itertools
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import default_collate

from mams_patches import ranks
from mams_patches.backbone import load_backbone
from mams_patches.errors import UserError
from mams_patches.hooks import Hooks
from mams_patches.models.calibration import calibrate, calibration_is_due
from mams_patches.models.captioner import attach_mams
from mams_patches.swinbert import data, options, weights
from mams_patches.swinbert.captioner import SwinBertCaptioner
from mams_patches.swinbert.compat import Overridden
from mams_patches.swinbert.weights import CheckpointWatch
from mams_patches.training.engines.native import autocast
from mams_patches.training.run_trainer import RunTrainer
from mams_patches.training.settings import CALIBRATION_CLIPS
from mams_patches.upstream import flags
from mams_patches.upstream.saved import write_sidecar
from mams_patches.upstream.script import Original, run_main

log = logging.getLogger(__name__)
# The engine casts and clips. Upstream's restorer crashes whenever it has something to restore.
_PLAIN_LOOP = {
    "mixed_precision_method": "apex",
    "amp_opt_level": 0,
    "deepspeed_fp16": False,
    "distributed": False,
    "max_grad_norm": -1,
    "restore_ratio": -1,
}


class ScriptHooks:
    """All that the inference script needs."""

    captioner: SwinBertCaptioner

    def __init__(self, hooks: Hooks, script: dict[str, Any]) -> None:
        self.hooks, self.script = hooks, script
        self.checkout = Path(script["pythonpath"])
        hooks.replace(script["logger"], "handlers", list(script["logger"].handlers))
        hooks.replace(script["logger"], "disabled", script["logger"].disabled)
        for name in ("dist_init", "check_arguments", "get_swin_model", "get_bert_model", "VideoTransformer", "main"):
            hooks.wrap(script, name, getattr(self, name))
        hooks.wrap(script, "reload_pretrained_swin", self.get_swin_model)
        hooks.wrap(script, "update_existing_config_for_inference", options.evaluation_arguments)
        for name in ("get_custom_args", "main"):
            hooks.wrap(script, name, run_main)
        self.wrap_task()

    def wrap_task(self) -> None:
        self.hooks.replace(self.script, "extract_frames_from_video_path", data.extract_frames)
        self.hooks.wrap(self.script, "inference", self.inference)

    def attach(self, model: Any) -> None:
        """Called once upstream has built `model` and loaded what it wanted."""
        # Upstream has put --pretrained_checkpoint here, where a later evaluation would look for BERT's configuration.
        self.args.model_name_or_path = self.bert_folder
        self.captioner = SwinBertCaptioner(self.hooks, model, self.tokenizer, self.args)
        self.captioner.fast = self.args.mams_decoder == "fast"
        self.watch.finish(lambda: attach_mams(model, self.captioner.adapter, self.config, self.args.seed))

    def main(self, original: Original, args: Any) -> None:
        try:
            original(args)
        except UserError as error:
            if "DataLoader worker" not in str(error):
                raise
            # torch puts the worker's traceback before the message.
            raise UserError(str(error).splitlines()[-1].partition(": ")[2]) from None

    def dist_init(self, original: Original, args: Any) -> None:
        ranks.start_process_group()
        original(args)
        args.num_gpus = ranks.world_size()  # Upstream counts visible GPUs, in use or not, and finds none on a CPU.
        if args.device.type == "cuda":
            args.device = ranks.device()

    def check_arguments(self, original: Original, args: Any) -> None:
        options.check_arguments(args, self.checkout)
        self.args, self.config = args, flags.config_from(args)
        self.bert_folder, typed_folder = args.model_name_or_path, args.output_dir
        original(args)
        args.output_dir = typed_folder  # Upstream turns its spaces into underscores.

    def get_swin_model(self, original: Original, *arguments: Any) -> Any:
        with weights.building_swin(self.args, self.checkout):
            return original(*arguments)

    def get_bert_model(self, original: Original, args: Any) -> Any:
        with weights.building_bert(args):
            bert, config, self.tokenizer = original(args)
        return bert, config, self.tokenizer

    def VideoTransformer(self, original: Original, args: Any, *parts: Any) -> Any:
        model = original(args, *parts)
        self.watch = self.hooks.enter_context(CheckpointWatch(self.script, model, args))
        return model

    def inference(self, original: Original, args: Any, video: str, *rest: Any) -> None:
        if video == "None":  # upstream's default
            raise UserError("there is no video to caption; give one as --test_video_fname")
        original(args, video, *rest)


class _AllEpochs:
    """Upstream's loop makes one pass over its loader for the whole training."""

    def __init__(self, epoch: Any, count: int, length: int) -> None:
        self.epoch, self.count, self.length = epoch, count, length

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[Any]:
        return itertools.chain.from_iterable(itertools.repeat(self.epoch, self.count))


class TrainingHooks(ScriptHooks):
    """For `run_caption_VidSwinBert.py`. Whatever the engine, its loop takes the apex path, on the trainer's proxies."""

    def wrap_task(self) -> None:
        hooks, script = self.hooks, self.script
        for name in ("make_data_loader", "mixed_precision_init", "train", "evaluate"):
            hooks.wrap(script, name, getattr(self, name))
        hooks.wrap(importlib.import_module("src.datasets.vl_dataloader"), "build_dataset", self.build_dataset)
        data_sets = importlib.import_module("src.datasets.vision_language_tsv")
        hooks.replace(data_sets, "extract_frames_from_video_path", data.extract_frames)
        hooks.replace(script, "amp", Overridden(script["amp"], scale_loss=self.scale_loss))

    def main(self, original: Original, args: Any) -> None:
        try:
            super().main(original, args)
        finally:
            self.script["TB_LOGGER"].close()

    def check_arguments(self, original: Original, args: Any) -> None:
        asked_stage = args.zero_opt_stage
        super().check_arguments(original, args)
        logs, defaults = Path(args.output_dir, "tensorboard"), options.engine_defaults(args)
        # One epoch, because upstream's loader holds them all.
        self.trainer = flags.trainer_for(args, logs, args.gradient_accumulation_steps, 1, **defaults)
        settings = self.trainer.settings
        if args.do_train and settings.engine == "deepspeed" and settings.zero_stage == 0 and asked_stage > 0:
            log.warning("warning: upstream ignores --zero_opt_stage; pass --mams-zero-stage to use ZeRO")
        if self.trainer.keeps_run:  # It has its own log, and its ranks outlive the script.
            self.hooks.set(self.script["TB_LOGGER"], "create", self.script["mkdir"])
            self.hooks.replace(self.script, "dist", Overridden(torch.distributed, destroy_process_group=lambda: None))

    def attach(self, model: Any) -> None:
        super().attach(model)
        if isinstance(run := self.trainer, RunTrainer):
            self.captioner.read = load_backbone(run.run.backbone).reader(run.settings).read

    def build_dataset(self, original: Original, args: Any, yaml_file: str, tokenizer: Any, is_train: bool) -> Any:
        places = (Path(yaml_file), Path(args.data_dir, yaml_file))
        if (found := next((place for place in places if place.is_file()), None)) is None:
            raise UserError(f"there is no {places[1]}; check --data_dir, --train_yaml and --val_yaml")
        samples = original(args, str(found.absolute()), tokenizer, is_train=is_train)
        data.refuse_damaged_frames(samples)
        if not is_train:
            data.one_row_a_video(samples)
        return samples

    def make_data_loader(self, original: Original, args: Any, *rest: Any, is_train: bool) -> Any:
        trainer = self.trainer
        if not is_train:
            evaluates = args.do_eval or args.evaluate_during_training
            return original(args, *rest, is_train=False) if evaluates else None
        loader = original(args, *rest, is_train=True)
        if isinstance(trainer, RunTrainer):
            clips, read = trainer.train_clips, self.captioner.read
            loader.dataset.decode_and_get_frames = lambda key, *segment: data.channels_first(read(clips[int(key)]))
            return _AllEpochs(trainer.watch(loader), trainer.epochs, trainer.total_updates * trainer.accumulation)
        if len(loader) // trainer.accumulation < max(args.num_train_epochs, 1):
            raise UserError(f"{len(loader.dataset)} captions do not fill one update; lower --per_gpu_train_batch_size")
        return trainer.watch(loader)

    def mixed_precision_init(self, original: Original, args: Any, model: Any) -> tuple[Any, ...]:
        if not args.do_train:
            return args, model, None, None
        _, _, optimizer, schedule = original(_for_the_loop(args), model)
        engaged = self.trainer.engage(self.captioner, optimizer, max(args.max_grad_norm, 0), [schedule])
        # ZeRO drops the groups of a frozen Swin.
        schedule.base_lrs = [group["initial_lr"] for group in optimizer.param_groups]
        return args, *engaged, schedule

    def train(self, original: Original, args: Any, *arguments: Any) -> Any:
        *before, saver, optimizer, schedule = arguments

        def save_model(folder: str, step: int, *state: Any) -> None:
            self.trainer.end_update()
            if step % args.global_iters_per_epoch == 0:
                self.trainer.monitor.end_epoch(step // args.global_iters_per_epoch - 1)
            self._calibrate(for_saving=True)
            saver.save_model(folder, step, *state)
            if ranks.rank() == 0:
                configs = {"bert": self.captioner.model.config.to_dict()}
                write_sidecar(Path(folder, "model.bin"), self.config, args, configs, self.tokenizer.vocab)

        if self.trainer.keeps_run:
            return original(_for_the_loop(args), *before, self.script["NoOp"](), optimizer, schedule)
        watched = Overridden(saver, save_args=lambda loop_args: saver.save_args(args), save_model=save_model)
        last_checkpoint = original(_for_the_loop(args), *before, watched, optimizer, schedule)
        self.trainer.monitor.close()  # The loop may have left its loader early.
        return last_checkpoint

    @contextmanager
    def scale_loss(self, loss: Tensor, optimizer: Any, delay_unscale: bool) -> Iterator[Tensor]:
        """Upstream adds up the gradients of its micro-batches."""
        accumulation = self.trainer.accumulation
        yield loss * (self.args.get("mams_gradient_scale", accumulation) / accumulation)

    def evaluate(self, original: Original, args: Any, *rest: Any) -> Any:
        self._calibrate(for_saving=False)
        with autocast(self.trainer.settings.precision):
            return original(_for_the_loop(args), *rest)

    def _calibrate(self, *, for_saving: bool) -> None:
        """Every rank reads the same videos, and so gets the same thresholds."""
        if not calibration_is_due(self.captioner, for_saving=for_saving):
            return
        loading = {"batch_size": self.args.per_gpu_eval_batch_size, "num_workers": self.args.num_workers}
        with self.trainer.between_steps():
            samples = self.captioner.data_set(self.args.train_yaml, for_training=False)
            calibrate(self.captioner, samples, CALIBRATION_CLIPS, alone=True, collate_fn=_model_inputs, **loading)


def _model_inputs(samples: list[Any]) -> Any:
    return default_collate([tensors for _, tensors, _ in samples])


def _for_the_loop(args: Any) -> Any:
    return type(args)({**args, **_PLAIN_LOOP})
