"""What the commands need from a backbone. Each has a `BACKBONE` in `mams_patches.NAME.backbone`."""

import copy
import importlib
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from types import MappingProxyType
from typing import Any, Generic, Literal, Self, TypeVar

import numpy as np

import mams_patches
from mams_core import MamsConfig
from mams_patches.data.frame_cache import FrameCache, check_videos
from mams_patches.data.manifest import Clip, video_of
from mams_patches.data.segments import Reel, held
from mams_patches.data.video import Frames, Sample, Video, read_frames, write_video
from mams_patches.errors import UserError
from mams_patches.files import cache_dir
from mams_patches.hooks import is_installed
from mams_patches.models.captioner import TrainedCaptioner
from mams_patches.models.options import Loading
from mams_patches.models.text import UpstreamText
from mams_patches.models.weights import load_exactly
from mams_patches.scoring.corpus import Tokenizer
from mams_patches.training.run import Run, verify, verify_word_count
from mams_patches.training.run_trainer import RunTrainer
from mams_patches.training.settings import TrainSettings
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
    telltale: str | None = None
    """The name of a tensor that only checkpoints of this backbone's upstream script have."""
    _reads_as_script = False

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
    def open(self, run: Run, checkout: Path | None) -> AbstractContextManager[TrainedCaptioner]:
        """Build the run's model on this rank's device. The caller loads its weights."""

    def asset_files(self, settings: SettingsT) -> list[str]:
        """What `write_assets` wrote in release 0.1, whose runs do not list their assets."""
        return []

    def verify_assets(self, run: Run) -> None:
        verify(run.assets, run.checksums or self.asset_files(self.settings(run)), run.checksums)
        if not run.checksums and run.weights is None:  # A published model may have more rows than words.
            verify_word_count(run.assets)

    def check(self, settings: SettingsT, config: MamsConfig | None) -> None:
        """Refuse settings that cannot work with this method."""

    def upstream_text(self, settings: SettingsT) -> UpstreamText | None:
        """What becomes of a caption in upstream's code, if that has a BERT tokenizer."""
        return None

    def fit_to_captions(
        self, settings: SettingsT, captions: Sequence[str], assets: Path, given: Collection[str]
    ) -> SettingsT:
        """Before a new run trains, warn of captions that it cannot write. The `given` settings are the user's."""
        if (text := self.upstream_text(settings)) is not None:
            text.prepare(captions, assets, is_benchmark=settings.dataset is not None)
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

    def bundle(self, settings: SettingsT, assets: Path) -> dict[str, Any]:
        """Copy into `assets` the folders of this machine that `open` reads. Returns the settings that name them now."""
        return {}

    def reference_text(self, caption: str, dataset: str) -> str:
        """A reference caption as upstream hands it to its scorer."""
        return caption

    def fit_to_upstream_weights(self, settings: SettingsT, weights: Path) -> SettingsT:
        """`settings` with whatever a captioning checkpoint in upstream's format decides."""
        return settings

    def load_upstream_weights(self, captioner: TrainedCaptioner, settings: SettingsT, weights: Path) -> None:
        """Load such a checkpoint into the model, accounting for every tensor."""
        load_exactly(captioner.model, weights)

    def read_saved(self, saved: SavedModel, checkout: Path, assets: Path) -> None:
        """Find the settings of a checkpoint that has the `telltale`, and write the assets that `open` needs."""
        raise NotImplementedError

    def script_frames(self, available: int, count: int) -> np.ndarray:
        """Which `count` of a video's frames upstream's script evaluates on."""
        raise NotImplementedError

    def as_script(self) -> Self:
        """This backbone, but reading the `script_frames` of a clip."""
        twin = copy.copy(self)
        twin._reads_as_script = True
        return twin

    def bench_clip(self, settings: SettingsT, stem: Path, random: np.random.Generator) -> Clip:
        """Write a clip of noise that fills the model's input, in a file whose name starts with `stem`."""
        side = self.frame_size(settings) or 224
        write_video(
            stem.with_suffix(".mkv"), random.integers(256, size=(settings.frames, side, side, 3), dtype=np.uint8), 8
        )
        return Clip(stem.name, "train", (BENCH_CAPTION,), video=stem.with_suffix(".mkv"))

    def settings(self, run: Run) -> SettingsT:
        return self.settings_type.parse(run.settings)

    def frame_size(self, settings: SettingsT) -> int | None:
        """The side of the square that videos are scaled and cropped to as they are read."""
        return None

    def frame_cache(self, settings: SettingsT) -> FrameCache:
        return FrameCache(cache_dir() / "frames", settings.frames, self.frame_size(settings))

    def unreadable(self, settings: SettingsT, clips: Sequence[Clip], skip_bad: bool) -> list[Clip]:
        """The clips to leave out. Without `skip_bad`, the first of them is an error."""
        for clip in clips:
            if clip.video is None:
                raise UserError(f"clip {clip.id} has no `video`, which this backbone reads; univl reads `features`")
        workers = max(settings.workers, 1)
        if settings.cache_frames:
            return self.frame_cache(settings).fill(clips, workers, skip_bad)
        return check_videos(clips, workers, skip_bad)

    def decode(self, settings: SettingsT, reel: Reel, clip: Clip) -> Frames | Sample:
        """The clip's frames, in the form that the captioner takes from a `Decoded` clip."""
        if self._reads_as_script:
            return reel.frames_at(self._script_times(settings, clip)[1], self.frame_size(settings))
        return reel.frames_at(reel.video.middles(settings.frames, clip.start, clip.end), self.frame_size(settings))

    def read(self, settings: SettingsT, clip: Clip) -> np.ndarray:
        """The clip's frames, uint8 [T, H, W, 3]."""
        if frames := held(clip, Frames):
            return frames.pixels
        if self._reads_as_script:
            video, times = self._script_times(settings, clip)
            return video.frames_at(times, self.frame_size(settings)).pixels
        if settings.cache_frames:
            return self.frame_cache(settings).read(clip).pixels
        assert clip.video is not None
        size = self.frame_size(settings)
        return read_frames(clip.video, settings.frames, size=size, start=clip.start, end=clip.end).pixels

    def times(self, settings: SettingsT, clip: Clip) -> np.ndarray | None:
        """When each of those frames appears, in seconds; None where there are only features."""
        if self.reads == "features":
            return None
        if frames := held(clip, Frames):
            return frames.times
        if self._reads_as_script:
            return self._script_times(settings, clip)[1]
        if settings.cache_frames:
            return self.frame_cache(settings).read(clip).times
        video = Video(video_of(clip))
        return video.shown_at(video.middles(settings.frames, clip.start, clip.end))

    def pictures(self, settings: SettingsT, clip: Clip) -> np.ndarray | None:
        """The frames that a prediction's `frames` count, for display; None where there are only features."""
        return self.read(settings, clip)

    def _script_times(self, settings: SettingsT, clip: Clip) -> tuple[Video, np.ndarray]:
        video = Video(video_of(clip))
        start, end = video.segment(clip.start, clip.end)
        # Times are rounded to milliseconds, and the frame that appears at the end belongs to the next segment.
        first, last = np.searchsorted(video.frame_times, [start + 0.0015, end - 0.0015]) - 1
        times = video.frame_times[max(first, 0) : max(first, last, 0) + 1]
        return video, times[self.script_frames(len(times), settings.frames)]


def packages_with(module: str) -> list[str]:
    """The backbones that have a `backbone` module, to be trained, or a `pretrained` one."""
    packages = pkgutil.iter_modules(mams_patches.__path__)
    root = Path(mams_patches.__file__).parent
    return [each.name for each in packages if (root / each.name / f"{module}.py").is_file()]


def describe_backbone(name: str) -> Backbone[Any]:
    """Enough for its settings and recipes, which need none of its packages."""
    if name not in (names := packages_with("backbone")):
        raise UserError(f"unknown backbone {name!r}; choose from {', '.join(names)}")
    backbone: Backbone[Any] = importlib.import_module(f"mams_patches.{name}.backbone").BACKBONE
    return backbone


def load_backbone(name: str) -> Backbone[Any]:
    backbone = describe_backbone(name)
    if missing := [package for package in backbone.packages if not is_installed(package)]:
        raise UserError(f"{name} needs {', '.join(missing)}; in the mams folder, run: pip install '.[{name}]'")
    return backbone
