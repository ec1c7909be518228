"""UniVL for the `mams` commands. Upstream's `main_task_caption.py` trains."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import MappingProxyType

import numpy as np

from mams_patches import ranks
from mams_patches.backbone import BENCH_CAPTION, Backbone, UpstreamBackbone
from mams_patches.data.manifest import Clip, load_features
from mams_patches.errors import UserError
from mams_patches.models.captioner import Captioner
from mams_patches.models.text import UpstreamText, bert_words
from mams_patches.models.weights import account_for, read_weights, save_with_torch
from mams_patches.training.clip_reader import ClipReader
from mams_patches.training.run import Run
from mams_patches.training.run_trainer import RunTrainer
from mams_patches.univl import assets, data
from mams_patches.univl.saved import read_saved
from mams_patches.univl.script_hooks import PRETRAINING_HEADS
from mams_patches.univl.settings import UniVLSettings, recipe
from mams_patches.upstream.flags import as_flags, flags_for
from mams_patches.upstream.saved import read_overrides
from mams_patches.upstream.script import HOOKS_NAME, loaded_script, run_script

SCRIPT = "main_task_caption.py"
_PRETRAINED = "https://github.com/microsoft/UniVL/releases/download/v0/univl.pretrained.bin"
_INITIAL_WEIGHTS = "initial.bin"
_S3D_WIDTH = 1024  # of the features that upstream publishes


class UniVLBackbone(UpstreamBackbone[UniVLSettings]):
    settings_type = UniVLSettings
    reads = "features"
    tokenizer = "none"
    asset_settings = (*Backbone.asset_settings, "width", "heads", "dropout", "feature_width")
    packages = ("pandas",)
    bench_settings = MappingProxyType({"frames": 96})
    telltale = "normalize_video.visual_norm2d.weight"
    recipe, read_saved = staticmethod(recipe), staticmethod(read_saved)

    def upstream_text(self, settings: UniVLSettings) -> UpstreamText:
        return UpstreamText(settings.vocabulary, settings.max_words, own_tokens=1, tidies=False)

    def write_assets(
        self, settings: UniVLSettings, clips: Sequence[Clip], weights: str | None, folder: Path
    ) -> UniVLSettings:
        if weights is None and not settings.from_scratch:
            raise UserError(f"this recipe starts from {_PRETRAINED}; download it and give it as --weights")
        if weights is not None and not Path(weights).is_file():
            raise UserError(f"--weights {weights} is not a file or a run; UniVL's own is {_PRETRAINED}")
        fitted = {
            "feature_width": settings.feature_width or load_features(clips[0]).shape[1],
            "feature_model": settings.feature_model or clips[0].feature_model,
        }
        settings = settings.model_copy(update=fitted)
        assets.write_assets(settings, clips, folder)
        return settings

    def asset_files(self, settings: UniVLSettings) -> list[str]:
        return ["bert/vocab.txt", *(f"{part}/{part}_config.json" for part in assets.PARTS)]

    def reader(self, settings: UniVLSettings) -> ClipReader:
        return data.FeatureReader(settings)

    def export(self, run: Run, clips: Sequence[Clip]) -> None:
        data.export_clips(run.work, clips, self.settings(run), with_captions=True)
        if run.weights is not None:
            save_with_torch(read_weights(Path(run.weights)), run.work / _INITIAL_WEIGHTS)

    def train(self, run: Run, clips: Sequence[Clip], checkout: Path | None, trainer: RunTrainer) -> None:
        assert checkout is not None
        run_script(checkout, SCRIPT, self.training_arguments(run, trainer.epochs), run.logs)

    @contextmanager
    def open(self, run: Run, checkout: Path | None) -> Iterator[Captioner]:
        assert checkout is not None
        with loaded_script(checkout, SCRIPT, [*self._model_arguments(run), "--do_eval"], main=False) as script:
            script.init_model(script.get_args(), ranks.device(), 1, ranks.local_rank())
            captioner = getattr(script, HOOKS_NAME).captioner
            captioner.settings = self.settings(run)
            yield captioner

    def reference_text(self, caption: str, dataset: str) -> str:
        """Except on MSR-VTT, upstream decodes its references from their word pieces."""
        return caption if dataset == "msrvtt" else " ".join(bert_words(caption))

    def load_upstream_weights(self, captioner: Captioner, settings: UniVLSettings, weights: Path) -> None:
        state = read_weights(weights)
        account_for(captioner.model, state, weights, may_add=PRETRAINING_HEADS)
        captioner.model.load_state_dict(state, strict=False)

    def bench_clip(self, settings: UniVLSettings, stem: Path, random: np.random.Generator) -> Clip:
        np.save(stem.with_suffix(".npy"), random.normal(size=(settings.frames, _S3D_WIDTH)))
        transcript = " ".join([BENCH_CAPTION] * settings.max_words)
        return Clip(stem.name, "train", (BENCH_CAPTION,), features=stem.with_suffix(".npy"), transcript=transcript)

    def training_arguments(self, run: Run, epochs: int) -> list[str]:
        settings = self.settings(run)
        options = {
            "train_csv": run.work / data.IDS,
            "val_csv": run.work / data.IDS,  # The script insists on one. Our own validation replaces its evaluation.
            "data_path": run.work / data.TEXTS,
            "features_path": run.work / data.FEATURES,
            "epochs": epochs,
            "lr": settings.learning_rate,
            "coef_lr": settings.bert_rate_factor,
            "batch_size": settings.batch_size,
            "gradient_accumulation_steps": settings.accumulation,
            "batch_size_val": settings.eval_batch_size * settings.nproc,
            "num_thread_reader": settings.workers,
        }
        if run.weights is not None:
            options["init_model"] = run.work / _INITIAL_WEIGHTS
        return [*self._model_arguments(run), "--do_train", *as_flags(options)]

    def _model_arguments(self, run: Run) -> list[str]:
        settings = self.settings(run)
        options = {
            **{f"{part}_model": run.assets / part for part in assets.PARTS},
            "text_num_hidden_layers": settings.text_layers,
            "visual_num_hidden_layers": settings.visual_layers,
            "cross_num_hidden_layers": settings.cross_layers,
            "decoder_num_hidden_layers": settings.decoder_layers,
            "video_dim": settings.feature_width,
            "max_words": settings.max_words,
            "max_frames": settings.frames,
            "seed": run.seed,
            "output_dir": run.logs / "upstream",
        }
        lower_case = ["--do_lower_case"] if read_overrides(run.assets).get("do_lower_case", True) else []
        return ["--stage_two", *lower_case, *flags_for(run.method, run.mams), *as_flags(options)]


BACKBONE = UniVLBackbone()
