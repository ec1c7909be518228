"""mPLUG-2 for the `mams` commands. Upstream's `video_caption_mplug2.py` trains."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import MappingProxyType

from mams_patches import ranks
from mams_patches.backbone import UpstreamBackbone
from mams_patches.data.manifest import Clip
from mams_patches.errors import UserError
from mams_patches.hooks import Hooks
from mams_patches.models.captioner import Captioner, attach_mams
from mams_patches.models.text import VOCABULARY, UpstreamText, write_vocabulary
from mams_patches.mplug2 import clip, compat, configuration, data
from mams_patches.mplug2.building import Start, build_model
from mams_patches.mplug2.captioner import MPlug2Captioner
from mams_patches.mplug2.saved import PRETRAINED_URL, ScriptCheckpoint, read_saved
from mams_patches.mplug2.settings import MPlug2Settings, recipe
from mams_patches.training.clip_reader import ClipReader, ScriptReader
from mams_patches.training.run import Run
from mams_patches.training.run_trainer import RunTrainer
from mams_patches.upstream.flags import flags_for
from mams_patches.upstream.script import current_hooks, loaded_script, run_script
from mams_patches.upstream.stand_ins import bert_weights

SCRIPT = "video_caption_mplug2.py"


class MPlug2Backbone(UpstreamBackbone[MPlug2Settings]):
    settings_type = MPlug2Settings
    packages = compat.PACKAGES
    bench_settings = MappingProxyType({"precision": "fp32"})
    telltale = "visn_emb_norm.weight"
    recipe, read_saved = staticmethod(recipe), staticmethod(read_saved)

    def upstream_text(self, settings: MPlug2Settings) -> UpstreamText:
        return UpstreamText(settings.vocabulary, taught=data.without_punctuation)

    def write_assets(
        self, settings: MPlug2Settings, clips: Sequence[Clip], weights: str | None, folder: Path
    ) -> MPlug2Settings:
        if weights is not None:
            _check_weights(settings, Path(weights))
        elif not settings.from_scratch:
            raise UserError(f"this recipe starts from {PRETRAINED_URL}; download it and give it as --weights")
        texts = (f"{settings.prompt} {caption}" for each in clips for caption in each.captions)
        write_vocabulary(folder / VOCABULARY, settings.vocabulary, texts, settings.vocabulary_words)
        return settings

    def asset_files(self, settings: MPlug2Settings) -> list[str]:
        return [VOCABULARY]

    def reader(self, settings: MPlug2Settings) -> ClipReader:
        return ClipReader(settings, settings.read_size)

    def script_reader(self, settings: MPlug2Settings) -> ClipReader:
        return ScriptReader(settings, settings.read_size, data.script_frames)

    def export(self, run: Run, clips: Sequence[Clip]) -> None:
        data.export_clips(run.work, clips)

    def train(self, run: Run, clips: Sequence[Clip], checkout: Path | None, trainer: RunTrainer) -> None:
        assert checkout is not None
        settings = self.settings(run)
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary)
            config = configuration.write_config(
                folder, settings, run.assets, run.work / data.ANNOTATIONS, trainer.epochs
            )
            options = {
                "config": folder / configuration.CONFIG,
                "output_dir": run.work / f"upstream-{ranks.rank()}",
                "seed": run.seed,
                "accum_steps": settings.accumulation,
                "mams-workers": settings.workers,
            }
            if run.weights is not None:
                options["mams-clip" if clip.is_converted(Path(run.weights)) else "checkpoint"] = run.weights
            arguments = [*configuration.script_arguments(config, settings, options), *flags_for(run.method, run.mams)]
            run_script(checkout, SCRIPT, arguments, run.logs)

    @contextmanager
    def open(self, run: Run, checkout: Path | None) -> Iterator[Captioner]:
        assert checkout is not None
        settings = self.settings(run)
        with loaded_script(checkout, SCRIPT, [], main=False) as script, tempfile.TemporaryDirectory() as temporary:
            config = configuration.write_config(Path(temporary), settings, run.assets, run.work / data.ANNOTATIONS, 1)
            tokenizer = script.BertTokenizer.from_pretrained(config["text_encoder"])
            model = build_model(config, tokenizer, Start(settings.vision_layers)).to(ranks.device())
            captioner = MPlug2Captioner(model, config, settings, self.reader(settings).read)
            compat.checkpoint_text_without_reentry(current_hooks())
            captioner.take_over_forward(current_hooks())
            attach_mams(model, captioner.adapter, run.mams, run.seed)
            yield captioner

    def load_upstream_weights(self, captioner: Captioner, settings: MPlug2Settings, weights: Path) -> None:
        checkpoint = ScriptCheckpoint(weights)
        with Hooks() as hooks:
            checkpoint.hand_to_script(hooks, captioner, settings.ignore_weights, from_baseline=False)
            captioner.model.load_state_dict(checkpoint.state, strict=False)


def _check_weights(settings: MPlug2Settings, weights: Path) -> None:
    if not clip.is_converted(weights):
        ScriptCheckpoint(weights)
    elif settings.bert is not None:
        bert_weights(settings.bert)


BACKBONE = MPlug2Backbone()
