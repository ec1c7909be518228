"""The script's hooks under `mams train`, which reads the clips, validates and saves by itself."""

import functools
from types import SimpleNamespace
from typing import Any

from mams_patches import ranks
from mams_patches.hooks import Hooks
from mams_patches.injection.script import Original
from mams_patches.mplug2 import data
from mams_patches.mplug2.backbone import BACKBONE
from mams_patches.mplug2.schedule import BATCHES_PER_UPDATE, schedule_position
from mams_patches.mplug2.script.hooks import ScriptHooks
from mams_patches.mplug2.settings import MPlug2Settings, Switches
from mams_patches.mplug2.weights.building import Start
from mams_patches.training.run_trainer import RunTrainer
from mams_patches.training.trainer import trainer_in_charge


class RunHooks(ScriptHooks):
    trainer: RunTrainer

    def __init__(self, hooks: Hooks, script: dict[str, Any]) -> None:
        super().__init__(hooks, script)
        trainer = trainer_in_charge.get()
        assert isinstance(trainer, RunTrainer) and isinstance(trainer.settings, MPlug2Settings)
        self.settings = settings = trainer.settings
        self.read = functools.partial(BACKBONE.read, settings)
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
