"""SmolVLM for `mams train`. The published weights stay frozen, and a run stores its LoRA adapters."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mams_core import MamsConfig
from mams_patches import ranks
from mams_patches.backbone import Backbone
from mams_patches.data.manifest import Clip, video_of
from mams_patches.data.segments import Reel, held
from mams_patches.data.video import Sample, Video
from mams_patches.errors import UserError
from mams_patches.models.captioner import attach_mams
from mams_patches.models.glance import Footage
from mams_patches.models.hub import read_model_json
from mams_patches.models.options import Loading, changed
from mams_patches.models.weights import read_weights
from mams_patches.smolvlm.text import Prompter
from mams_patches.smolvlm.tuning import base_model
from mams_patches.smolvlm.tuning.captioner import TunedCaptioner
from mams_patches.smolvlm.tuning.settings import SmolVlmSettings, recipe
from mams_patches.training.clip_reader import ClipReader
from mams_patches.training.loop import start_from, train_with_adamw
from mams_patches.training.run import Run
from mams_patches.training.run_trainer import RunTrainer

log = logging.getLogger(__name__)
_MOST_TOKENS = 512


class _SampleReader(ClipReader):
    def decode(self, reel: Reel, clip: Clip) -> Sample:
        return reel.sample(self.count, clip.start, clip.end)

    def times(self, clip: Clip) -> np.ndarray:
        if sample := held(clip, Sample):
            return sample.times
        video = Video(video_of(clip))
        return np.unique(video.shown_at(self._moments(video, clip)))

    def pictures(self, clip: Clip) -> np.ndarray:
        return Footage(clip, self.count).thumbnails


class SmolVlmBackbone(Backbone[SmolVlmSettings]):
    settings_type = SmolVlmSettings
    asset_settings = ("model", "lora_rank", "lora_alpha", "tune_encoder")
    glances = True

    def recipe(self, size: str, method: str, dataset: str | None) -> dict[str, Any]:
        return recipe(size, method)

    def settings_of(self, loading: Loading, name: str) -> dict[str, Any]:
        names = {"glance": "glance", "precision": "encoder_precision"}
        return {names[option]: value for option, value in changed(loading).items() if option in names}

    def default_weights(self, settings: SmolVlmSettings) -> str:
        return settings.model

    def check(self, settings: SmolVlmSettings, config: MamsConfig | None) -> None:
        if settings.small_image_size is not None and not (config and config.glances):
            raise UserError("small_image_size needs frames that are not encoded yet; use mams-glance or mams-learned")

    def write_assets(
        self, settings: SmolVlmSettings, clips: Sequence[Clip], weights: str | None, folder: Path
    ) -> SmolVlmSettings:
        if weights is not None and Path(weights).is_file():
            raise UserError(f"{weights} is one file; give a SmolVLM model's folder, its hub name, or a run")
        name = weights or settings.model
        model = base_model.record_base_model(name, folder)
        _check_small_size(settings.small_image_size, model)
        prompter = Prompter(model)
        lengths = [len(prompter.answer(caption)) for clip in clips for caption in clip.captions]
        room = settings.max_tokens or min(max(lengths), _MOST_TOKENS)
        if cut := sum(length > room for length in lengths):
            log.warning("warning: %d of %d captions are cut at %d tokens; raise max_tokens", cut, len(lengths), room)
        return settings.model_copy(update={"model": name, "max_tokens": room})

    def train(self, run: Run, clips: Sequence[Clip], checkout: Path | None, trainer: RunTrainer) -> None:
        settings, captioner = self.settings(run), self._build(run)
        if run.weights is not None and Path(run.weights).is_file():  # another run's adapters
            start_from(captioner, read_weights(Path(run.weights)), run.weights)
        routers = set(captioner.mams.routers.parameters() if captioner.mams else ())
        trained = [each for each in captioner.model.parameters() if each.requires_grad]
        groups = [
            {"params": [each for each in trained if each not in routers], "weight_decay": settings.weight_decay},
            {"params": [each for each in trained if each in routers], "lr": settings.router_learning_rate},
        ]
        train_with_adamw(captioner, clips, trainer, [group for group in groups if group["params"]], settings.warmup)

    @contextmanager
    def open(self, run: Run, checkout: Path | None) -> Iterator[TunedCaptioner]:
        captioner = self._build(run)
        captioner.narrow()
        yield captioner

    def asset_files(self, settings: SmolVlmSettings) -> list[str]:
        return [base_model.RECORD]

    def record_revisions(self, settings: SmolVlmSettings, config: MamsConfig | None, assets: Path) -> None:
        base_model.record_revisions(settings.model, _glance_of(settings, config), assets)

    def bundle(self, run: Run, target: Path) -> dict[str, Any]:
        settings = self.settings(run)
        return base_model.bundle(settings.model, _glance_of(settings, run.mams), run.assets, target)

    def reader(self, settings: SmolVlmSettings) -> ClipReader:
        """What `cache_frames` keeps here is tokens, and only of the frames that a module asks for."""
        return _SampleReader(settings.model_copy(update={"cache_frames": False}))

    def _build(self, run: Run) -> TunedCaptioner:
        settings = self.settings(run)
        torch.manual_seed(run.seed)
        captioner = TunedCaptioner(settings, run.assets)
        captioner.model.to(ranks.device())
        if run.mams is not None and run.mams.learn_from == "glance":
            captioner.adapter.glance_width = captioner.glance.width
        attach_mams(captioner.model, captioner.adapter, run.mams, run.seed)
        return captioner


def _glance_of(settings: SmolVlmSettings, config: MamsConfig | None) -> str | None:
    return settings.glance if config is not None and config.glances else None


def _check_small_size(side: int | None, model: Path) -> None:
    config = read_model_json(model / "config.json")
    step, full = config["vision_config"]["patch_size"] * config["scale_factor"], config["vision_config"]["image_size"]
    if side is not None and (side % step or side > full):
        raise UserError(f"small_image_size must be a multiple of {step} up to {full}, not {side}")


BACKBONE = SmolVlmBackbone()
