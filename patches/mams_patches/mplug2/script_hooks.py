"""The flags that `video_caption_mplug2.py` gets, and wrappers for its functions, each named after the one it wraps."""

import argparse
import functools
import logging
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any, get_args

import numpy as np
import torch

from mams_patches import ranks
from mams_patches.data.manifest import Clip
from mams_patches.errors import UserError
from mams_patches.hooks import Hooks
from mams_patches.models.calibration import calibrate, calibration_is_due
from mams_patches.models.captioner import attach_mams
from mams_patches.models.hub import read_model_json
from mams_patches.mplug2 import clip, compat, data
from mams_patches.mplug2.backbone import BACKBONE
from mams_patches.mplug2.building import Start, build_model
from mams_patches.mplug2.captioner import MPlug2Captioner
from mams_patches.mplug2.configuration import BATCHES_PER_UPDATE, schedule_position
from mams_patches.mplug2.saved import ScriptCheckpoint
from mams_patches.mplug2.settings import MPlug2Settings, Switches
from mams_patches.training.engines.native import autocast
from mams_patches.training.run_trainer import RunTrainer
from mams_patches.training.settings import CALIBRATION_CLIPS
from mams_patches.training.trainer import trainer_in_charge
from mams_patches.upstream import flags
from mams_patches.upstream.saved import write_sidecar
from mams_patches.upstream.script import Original, run_main

log = logging.getLogger(__name__)
_UPSTREAM_WORKERS = 16
_NO_CLIPPING = 0
_NO_DIPS = -1  # The loop dips while its batch is at most 100 times the warm-up that it is told.


def add_flags(parser: argparse.ArgumentParser) -> None:
    flags.add_flags(parser)
    parser.add_argument("--local_rank", "--local-rank", help=argparse.SUPPRESS)  # Launchers also set LOCAL_RANK.
    group = parser.add_argument_group("MAMS for mPLUG-2", "See docs/mplug2.md in the mams repository.")
    group.add_argument(
        "--mams-clip", type=Path, metavar="FILE", help="from `mams convert-clip`; unread with --checkpoint"
    )
    group.add_argument("--mams-workers", type=int, default=_UPSTREAM_WORKERS, metavar="N", help="for each loader")
    for name, field in Switches.model_fields.items():
        kind: dict[str, Any] = {"choices": get_args(field.annotation) or None, "default": field.default}
        if field.annotation is bool:
            kind = {"action": "store_true"}
        group.add_argument(f"--mams-{name.replace('_', '-')}", help=field.description, **kind)


def parse_args(original: Callable[[], argparse.Namespace]) -> argparse.Namespace:
    """The script opens its configuration before `main`, where a mistake would get a traceback."""
    args = original()
    if not Path(args.config).is_file():
        raise UserError(f"--config {args.config} is not a file; upstream's are in configs_video/")
    return args


def switches_from(args: argparse.Namespace) -> Switches:
    if args.mams_method == "baseline" and args.mams_probe_text != "prompt":
        raise UserError("--mams-probe-text does nothing while MAMS is off; add --mams-method mams")
    if args.mams_workers < 0:
        raise UserError(f"--mams-workers must be 0 or more, not {args.mams_workers}")
    return Switches(**{name: getattr(args, f"mams_{name}") for name in Switches.model_fields})


class ScriptHooks:
    """For a script that a user started. `RunHooks` changes them for `mams train`."""

    read: Callable[[Clip], np.ndarray] | None = None

    def __init__(self, hooks: Hooks, script: dict[str, Any]) -> None:
        self.hooks, self.script = hooks, script
        self.loading = hooks.enter_context(Hooks())
        data.stop_retrying(hooks)
        for name in ("main", "create_dataset", "create_loader", "create_scheduler", "train", "evaluation"):
            hooks.wrap(script, name, getattr(self, name))
        hooks.wrap(script, "main", run_main)
        hooks.replace(script, "MPLUG2", lambda config, tokenizer: build_model(config, tokenizer, self.start()))

    def main(self, original: Original, args: argparse.Namespace, config: dict[str, Any]) -> None:
        self.args, self.config, self.method = args, config, flags.config_from(args)
        self.switches = self.chosen_switches()
        if not args.do_two_optim and "lr" not in config["optimizer"]:
            raise UserError(f"{args.config} gives the optimizer no single lr; add one, or pass --do_two_optim")
        amp = {"engine": "apex", "precision": "fp16"} if args.do_amp and torch.cuda.is_available() else {}
        if args.do_amp and not amp:
            log.warning("--do_amp needs a GPU, so it is ignored")
        args.do_amp = False  # The engine casts and scales.
        logs, epochs = Path(args.output_dir) / "tensorboard", config["schedular"]["epochs"]
        self.trainer = flags.trainer_for(args, logs, args.accum_steps, epochs, **amp)
        self.checkpoint = ScriptCheckpoint(Path(args.checkpoint)) if args.checkpoint else None
        with Hooks() as hooks:
            hooks.wrap(torch, "save", self.save)
            original(args, config)

    def save(self, original: Original, content: Any, file: Any, *rest: Any, **options: Any) -> None:
        original(content, file, *rest, **options)
        if isinstance(content, dict) and content.get("config") is self.config:  # the script's own checkpoint
            write_sidecar(Path(file), self.method, vars(self.args), self.configs, self.captioner.model.tokenizer.vocab)

    def chosen_switches(self) -> Switches:
        return switches_from(self.args)

    def start(self) -> Start:
        """A checkpoint replaces all of CLIP and BERT, so they are read only without one."""
        if self.checkpoint is not None:
            return Start(self.checkpoint.vision_layers)
        converted = self.args.mams_clip or Path(f"{self.config['clip_name']}.safetensors")
        if not clip.is_converted(converted):
            raise UserError(
                f"{converted} is missing or holds no CLIP; run `mams convert-clip` on {clip.ARCHIVE_URL}, "
                "or give a --checkpoint"
            )
        return Start(None, converted, self.switches.fix_clip_positions, self.args.text_encoder, self.args.text_decoder)

    def attach(self, model: Any) -> None:
        """Called before the script builds its optimiser and then loads its checkpoint."""
        self.captioner = MPlug2Captioner(model, self.config, self.switches, self.read)
        self.configs = {"bert": read_model_json(Path(self.config["bert_config"]))}
        self.captioner.fast = self.args.mams_decoder == "fast"
        self.captioner.take_over_forward(self.hooks)
        attach_mams(model, self.captioner.adapter, self.method, self.args.seed)
        if self.checkpoint is not None:
            from_baseline = not self.args.evaluate or self.args.mams_from_baseline
            self.checkpoint.hand_to_script(
                self.loading, self.captioner, self.switches.ignore_weights, from_baseline=from_baseline
            )

    def engage(self, optimizer: Any) -> None:
        """Called once the weights are loaded. The engine takes the place of apex's DDP."""
        self.loading.close()
        self.args.distributed = False
        if self.method is not None or ranks.world_size() > 1 or self.trainer.settings.engine != "torch":
            compat.checkpoint_text_without_reentry(self.hooks)
        if not self.args.evaluate:
            self.model, self.optimizer = self.trainer.engage(self.captioner, optimizer, _NO_CLIPPING)

    def create_dataset(self, original: Original, kind: str, config: dict[str, Any]) -> Any:
        data.check_annotation_files(config)
        self.training_samples, test = samples = original(kind, config)
        if not len(test):
            raise UserError(f"test_file {config['test_file']} is empty; the script evaluates on it")
        for each in [test] if self.args.evaluate else samples:
            data.check_videos_exist(each)
        return samples

    def create_loader(self, original: Original, *args: Any, **options: Any) -> Any:
        training, test = original(*args, **{**options, "num_workers": [self.args.mams_workers] * 2})
        if not self.args.evaluate and len(training) < self.args.accum_steps:
            raise UserError("the training captions do not fill one update; lower batch_size_train or --accum_steps")
        return self.trainer.watch(training), test

    def create_scheduler(self, original: Original, options: Any, optimizer: Any) -> Any:
        options["num_iterations"] = max(options["num_iterations"], 1)  # A run may end within its warm-up.
        return original(options, optimizer)

    def train(
        self,
        original: Original,
        model: Any,
        loader: Any,
        optimizer: Any,
        tokenizer: Any,
        epoch: int,
        warmup: int,
        device: torch.device,
        scheduler: Any,
        config: dict[str, Any],
        **options: Any,
    ) -> Any:
        if hasattr(loader.sampler, "set_epoch"):
            loader.sampler.set_epoch(epoch)
        warmup = _NO_DIPS if self.switches.fix_warmup else warmup
        config = {**config, "prompt": self.captioner.training_prompt}
        return original(
            self.model, loader, self.optimizer, tokenizer, epoch, warmup, device, scheduler, config, **options
        )

    def evaluation(self, original: Original, model: Any, loader: Any, *rest: Any) -> list[Any]:
        self._calibrate(loader)
        with autocast(self.trainer.settings.precision):
            results = original(model, loader, *rest)
        # The sampler pads the ranks' shares with videos that another rank has.
        return list(results[: len(range(ranks.rank(), len(loader.dataset), ranks.world_size()))])

    def _calibrate(self, test_loader: Any) -> None:
        """The script evaluates before it saves, so each checkpoint holds its thresholds."""
        if not calibration_is_due(self.captioner, for_saving=not self.args.evaluate):
            return
        if not len(samples := data.as_test_samples(self.training_samples, test_loader.dataset)):
            raise UserError("routing is calibrated on training videos, and train_file is empty; or set --mams-module")
        loading = {name: getattr(test_loader, name) for name in ("batch_size", "num_workers", "collate_fn")}
        with self.trainer.between_steps():
            calibrate(self.captioner, samples, CALIBRATION_CLIPS, **loading)


class RunHooks(ScriptHooks):
    """Under `mams train`, which reads the clips, validates and saves by itself."""

    trainer: RunTrainer

    def __init__(self, hooks: Hooks, script: dict[str, Any]) -> None:
        super().__init__(hooks, script)
        trainer = trainer_in_charge.get()
        assert isinstance(trainer, RunTrainer) and isinstance(trainer.settings, MPlug2Settings)
        self.settings = settings = trainer.settings
        self.read = BACKBONE.reader(settings).read
        at_random = functools.partial(data.random_frames, count=settings.frames, size=settings.read_size)
        data.read_exported_clips(hooks, trainer.train_clips, self.read if settings.cache_frames else at_random)
        hooks.replace(script["utils"], "init_distributed_mode", self._already_distributed)
        hooks.replace(script["utils"], "is_main_process", lambda: False)  # Only that one scores and saves.
        hooks.replace(script, "save_result", lambda *args: None)

    def chosen_switches(self) -> Switches:
        return self.settings

    def start(self) -> Start:
        settings, clip = self.settings, self.args.mams_clip
        bert = settings.bert if clip else None
        return Start(settings.vision_layers, clip, settings.fix_clip_positions, bert, bert)

    def engage(self, optimizer: Any) -> None:
        super().engage(optimizer)
        self.hooks.wrap(self.optimizer, "step", self._step_at_scheduled_rate)

    def create_dataset(self, original: Original, kind: str, config: dict[str, Any]) -> Any:
        return original(kind, config)

    def create_scheduler(self, original: Original, options: Any, optimizer: Any) -> Any:
        """The schedule has no state, and follows the trainer's count. The loop gets one that does nothing."""
        options["num_iterations"] = (self.trainer.total_updates - self.settings.warmup_steps) * BATCHES_PER_UPDATE
        self.schedule, epochs = super().create_scheduler(original, options, optimizer)
        return SimpleNamespace(step=lambda position: None, step_mode=True), epochs

    def train(self, original: Original, model: Any, loader: Any, *rest: Any, **options: Any) -> Any:
        trainer = self.trainer
        if trainer.update >= (trainer.epoch + 1) * trainer.per_epoch:
            return list(loader)  # A resumed run passes over this epoch, and upstream cannot average an empty one.
        return super().train(original, model, loader, *rest, **options)

    def evaluation(self, original: Original, model: Any, loader: Any, *rest: Any) -> list[Any]:
        return []

    def _step_at_scheduled_rate(self, original: Original) -> None:
        settings, trainer = self.settings, self.trainer
        dips = not settings.fix_warmup
        self.schedule.step(schedule_position(trainer.update, trainer.per_epoch, settings.warmup_steps, dips=dips))
        original()

    def _already_distributed(self, args: Any) -> None:
        args.distributed, args.device = False, str(ranks.device())
