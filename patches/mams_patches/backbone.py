"""What the commands need from a backbone. Each has a `BACKBONE` in `mams_patches.NAME.backbone`."""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from types import MappingProxyType
from typing import Any, Generic, Literal, TypeVar, cast

import numpy as np

from mams_core import MamsConfig
from mams_patches.data.manifest import Clip
from mams_patches.data.video import write_video
from mams_patches.errors import UserError
from mams_patches.hooks import require_extra
from mams_patches.models.captioner import Captioner
from mams_patches.models.options import Loading
from mams_patches.models.text import UpstreamText
from mams_patches.models.weights import load_exactly
from mams_patches.models.writer import packages_with
from mams_patches.scoring.corpus import Tokenizer
from mams_patches.training.clip_reader import ClipReader
from mams_patches.training.run import Run, verify, verify_word_count
from mams_patches.training.run_trainer import RunTrainer
from mams_patches.training.settings import TrainSettings
from mams_patches.upstream.checkouts import upstream, upstream_names
from mams_patches.upstream.saved import SavedModel

SettingsT = TypeVar("SettingsT", bound=TrainSettings)
BENCH_CAPTION = "a man in a red shirt slices an onion on a wooden board"


class Backbone(ABC, Generic[SettingsT]):
    settings_type: type[SettingsT]
    frames_per_slot = 1
    reads: Literal["video", "features"] = "video"
    tokenizer: Tokenizer = "ptb"
    """The one that upstream scores with."""
    packages: tuple[str, ...] = ()
    """The imports that the backbone's extra provides."""
    asset_settings: tuple[str, ...] = ("vocabulary", "vocabulary_words")
    """The settings that only `write_assets` reads. A run that inherits another's assets cannot change them."""
    weights_set_the_size = False
    """Whether `--weights` brings its own architecture, and so wants the fine-tuning recipe even without a GPU."""
    glances = False
    """Whether it can choose frames before its encoder, and so train with `mams-glance`."""
    has_int8 = False
    """Whether its fast path takes `--precision int8`."""
    bench_settings: Mapping[str, Any] = MappingProxyType({})
    """Where `mams bench` departs from the paper-size recipe."""
    bench_steps = 12

    @abstractmethod
    def recipe(self, size: str, method: str, dataset: str | None) -> dict[str, Any]:
        """Values for `settings_type` and, unless `method` is the baseline, for `MamsConfig`."""

    @abstractmethod
    def write_assets(self, settings: SettingsT, clips: Sequence[Clip], weights: str | None, folder: Path) -> SettingsT:
        """Check `weights` and write all that is needed to build the model. Returns `settings` fitted to the clips."""

    @abstractmethod
    def train(self, run: Run, clips: Sequence[Clip], checkout: Path | None, trainer: RunTrainer) -> None:
        """Train on `clips`, on this rank. `run.weights`, if any, is a file or folder, or else a hub name."""

    @abstractmethod
    def open(self, run: Run, checkout: Path | None) -> AbstractContextManager[Captioner]:
        """Build the run's model on this rank's device. The caller loads its weights."""

    def settings(self, run: Run) -> SettingsT:
        return self.settings_type.parse(run.settings)

    def reader(self, settings: SettingsT) -> ClipReader:
        return ClipReader(settings)

    def asset_files(self, settings: SettingsT) -> list[str]:
        """What `write_assets` writes, but for a spelling. An export takes no others."""
        return []

    def verify_assets(self, run: Run) -> None:
        verify(run.assets, run.checksums or self.asset_files(self.settings(run)), run.checksums)
        if not run.checksums and run.weights is None:  # A published model may have more rows than words.
            verify_word_count(run.assets)

    def check(self, settings: SettingsT, config: MamsConfig | None) -> None:
        """Refuse settings that cannot work with this method."""

    def fit_to_captions(
        self, settings: SettingsT, captions: Sequence[str], assets: Path, given: Collection[str]
    ) -> SettingsT:
        """Before a new run trains, warn of captions that it cannot write. The `given` settings are the user's."""
        return settings

    def settings_of(self, loading: Loading, name: str) -> dict[str, Any]:
        """The settings of the model `name` that a caller's options replace."""
        if loading.glance is not None:
            raise UserError(f"--glance is for a pretrained model, and {name} is a run or a checkpoint")
        if loading.precision == "int8" and not self.has_int8:
            raise UserError(f"{name} has no encoder for --precision int8; choose bf16, fp16 or fp32")
        if loading.precision == "int8" and loading.decoder != "fast":
            raise UserError("--precision int8 is a part of the fast path; leave it out, or --decoder upstream")
        return {}

    def default_weights(self, settings: SettingsT) -> str | None:
        """What training starts from without `--weights`."""
        return None

    def export(self, run: Run, clips: Sequence[Clip]) -> None:
        """Write the training clips into `run.work` as upstream expects them, once, before the ranks start."""

    def record_revisions(self, settings: SettingsT, config: MamsConfig | None, assets: Path) -> None:
        """For a new run: note which revisions of hub models `open` must read."""

    def bundle(self, run: Run, target: Path) -> dict[str, Any]:
        """Copy into `target` what `open` reads from other folders. Returns the settings that name those now."""
        return {}

    def reference_text(self, caption: str, dataset: str) -> str:
        """A reference caption as upstream hands it to its scorer."""
        return caption

    def bench_clip(self, settings: SettingsT, stem: Path, random: np.random.Generator) -> Clip:
        """Write a clip of noise that fills the model's input, in a file whose name starts with `stem`."""
        side = self.reader(settings).size or 224
        write_video(
            stem.with_suffix(".mkv"), random.integers(256, size=(settings.frames, side, side, 3), dtype=np.uint8), 8
        )
        return Clip(stem.name, "train", (BENCH_CAPTION,), video=stem.with_suffix(".mkv"))


class UpstreamBackbone(Backbone[SettingsT]):
    """One that runs from a checkout. Its script's own checkpoints can caption too, without a run."""

    glances = has_int8 = True
    telltale: str
    """The name of a tensor that only checkpoints of this backbone's script have."""

    @abstractmethod
    def upstream_text(self, settings: SettingsT) -> UpstreamText:
        """What becomes of a caption in upstream's code."""

    @abstractmethod
    def read_saved(self, saved: SavedModel, checkout: Path, assets: Path) -> None:
        """Find the settings of a checkpoint that has the `telltale`, and write the assets that `open` needs."""

    def script_reader(self, settings: SettingsT) -> ClipReader:
        """What upstream's script evaluates on."""
        return self.reader(settings)

    def fit_to_upstream_weights(self, settings: SettingsT, weights: Path) -> SettingsT:
        """`settings` with whatever a captioning checkpoint in upstream's format decides."""
        return settings

    def load_upstream_weights(self, captioner: Captioner, settings: SettingsT, weights: Path) -> None:
        """Load such a checkpoint into the model, accounting for every tensor."""
        load_exactly(captioner.model, weights)

    def fit_to_captions(
        self, settings: SettingsT, captions: Sequence[str], assets: Path, given: Collection[str]
    ) -> SettingsT:
        self.upstream_text(settings).prepare(captions, assets, is_benchmark=settings.dataset is not None)
        return settings


def describe_backbone(name: str) -> Backbone[Any]:
    """Enough for its settings and recipes, which need none of its packages."""
    if name not in (names := packages_with("backbone")):
        raise UserError(f"unknown backbone {name!r}; choose from {', '.join(names)}")
    backbone: Backbone[Any] = importlib.import_module(f"mams_patches.{name}.backbone").BACKBONE
    return backbone


def load_backbone(name: str) -> Backbone[Any]:
    backbone = describe_backbone(name)
    require_extra(name, backbone.packages)
    return backbone


def upstream_backbones() -> dict[str, UpstreamBackbone[Any]]:
    """By name. As from `describe_backbone`, their packages may be missing."""
    return {name: cast(UpstreamBackbone[Any], describe_backbone(name)) for name in upstream_names()}


def load_upstream_backbone(name: str) -> UpstreamBackbone[Any]:
    return cast(UpstreamBackbone[Any], load_backbone(upstream(name).name))
