"""GIT for the `mams` commands. It needs no checkout, so the training loop is ours."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from mams_patches import ranks
from mams_patches.backbone import Backbone
from mams_patches.data.manifest import Clip
from mams_patches.git import building
from mams_patches.git.captioner import GitCaptioner
from mams_patches.git.settings import PRETRAINED, GitSettings, recipe
from mams_patches.models.captioner import attach_mams
from mams_patches.models.text import VOCABULARY, read_tokenizer
from mams_patches.training.clip_reader import ClipReader
from mams_patches.training.loop import start_from, train_with_adamw
from mams_patches.training.run import Run
from mams_patches.training.run_trainer import RunTrainer


class GitBackbone(Backbone[GitSettings]):
    settings_type = GitSettings
    asset_settings = ("vocabulary_words", "width", "heads", "layers", "vision_layers", "image_size", "patch_size")
    weights_set_the_size = True
    glances = True

    def recipe(self, size: str, method: str, dataset: str | None) -> dict[str, Any]:
        return recipe(size)

    def reader(self, settings: GitSettings) -> ClipReader:
        return ClipReader(settings, settings.image_size)

    def default_weights(self, settings: GitSettings) -> str | None:
        return None if settings.from_scratch else PRETRAINED

    def write_assets(
        self, settings: GitSettings, clips: Sequence[Clip], weights: str | None, folder: Path
    ) -> GitSettings:
        return building.write_assets(settings, clips, weights or self.default_weights(settings), folder)

    def fit_to_captions(
        self, settings: GitSettings, captions: Sequence[str], assets: Path, given: Collection[str]
    ) -> GitSettings:
        return building.fit_to_captions(settings, captions, assets, may_lengthen="max_words" not in given)

    def asset_files(self, settings: GitSettings) -> list[str]:
        return [VOCABULARY, "config.json"]

    def train(self, run: Run, clips: Sequence[Clip], checkout: Path | None, trainer: RunTrainer) -> None:
        settings = self.settings(run)
        captioner = self._build(run)
        model = captioner.model
        if (source := run.weights or self.default_weights(settings)) is not None:
            start_from(captioner, building.initial_weights(source, settings.frames), source)

        groups = [
            {"params": [each for each in model.parameters() if each.ndim == 2], "weight_decay": settings.weight_decay},
            {"params": [each for each in model.parameters() if each.ndim != 2], "weight_decay": 0.0},
        ]
        train_with_adamw(captioner, clips, trainer, groups, settings.warmup)

    @contextmanager
    def open(self, run: Run, checkout: Path | None) -> Iterator[GitCaptioner]:
        yield self._build(run)

    def _build(self, run: Run) -> GitCaptioner:
        settings = self.settings(run)
        torch.manual_seed(run.seed)
        model = building.build_model(settings, run.assets).to(ranks.device())
        captioner = GitCaptioner(model, read_tokenizer(run.assets), settings, self.reader(settings).read)
        attach_mams(model, captioner.adapter, run.mams, run.seed)
        return captioner


BACKBONE = GitBackbone()
