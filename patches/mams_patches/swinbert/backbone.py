"""SwinBERT for the `mams` commands. Upstream's `run_caption_VidSwinBert.py` trains."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mams_patches import ranks
from mams_patches.backbone import UpstreamBackbone
from mams_patches.data.manifest import Clip
from mams_patches.errors import UserError
from mams_patches.files import write_json
from mams_patches.models.captioner import Captioner
from mams_patches.models.text import BERT_WORDS, UpstreamText, write_vocabulary
from mams_patches.models.weights import read_weights
from mams_patches.swinbert import data
from mams_patches.swinbert.options import NO_WEIGHTS
from mams_patches.swinbert.saved import read_saved
from mams_patches.swinbert.settings import (
    CHECKOUT_BERT,
    FRAMES_PER_SLOT,
    FROM_CHECKOUT,
    PIXELS_PER_TOKEN,
    POSITIONS,
    SwinBertSettings,
    recipe,
)
from mams_patches.swinbert.weights import MASK, VIDEO_SWIN_HOME
from mams_patches.training.clip_reader import ClipReader, ScriptReader
from mams_patches.training.run import Run
from mams_patches.training.run_trainer import RunTrainer
from mams_patches.upstream.flags import as_flags, flags_for
from mams_patches.upstream.saved import read_overrides
from mams_patches.upstream.script import HOOKS_NAME, loaded_script, run_script

SCRIPT = "src/tasks/run_caption_VidSwinBert.py"
_KINETICS = "swin_base_patch244_window877_kinetics600_22k.pth"
_INITIAL_MODEL = Path("initial", "model.bin")
_MASK_EXPANSIONS = {"random": -1, "diagonal": 0, "bilinear": 1}
_MOST_MASKED_WORDS = 45


class SwinBertBackbone(UpstreamBackbone[SwinBertSettings]):
    settings_type = SwinBertSettings
    frames_per_slot = FRAMES_PER_SLOT
    packages = ("addict", "easydict", "einops", "six", "yaml")
    bench_steps = 19
    telltale = "trans_encoder.bert.img_embedding.weight"
    recipe, read_saved = staticmethod(recipe), staticmethod(read_saved)

    def upstream_text(self, settings: SwinBertSettings) -> UpstreamText:
        return UpstreamText(settings.vocabulary, settings.max_words, own_tokens=2)

    def write_assets(
        self, settings: SwinBertSettings, clips: Sequence[Clip], weights: str | None, folder: Path
    ) -> SwinBertSettings:
        if weights is None and not settings.from_scratch:
            raise UserError(
                f"this recipe starts from {_KINETICS}; get it at {VIDEO_SWIN_HOME} and give it as --weights"
            )
        if weights is not None:
            if not Path(weights).is_file():
                raise UserError(f"--weights {weights} is not a file or a run; give {_KINETICS} or a model.bin")
            _is_whole_model(Path(weights))
        words = BERT_WORDS
        if settings.vocabulary != FROM_CHECKOUT:
            captions = (caption for clip in clips for caption in clip.captions)
            words = write_vocabulary(folder / "vocab.txt", settings.vocabulary, captions, settings.vocabulary_words)
        # The sizes are flags, and the rest are the defaults of upstream's class.
        write_json(folder / "config.json", {"vocab_size": words, "max_position_embeddings": POSITIONS})
        return settings

    def asset_files(self, settings: SwinBertSettings) -> list[str]:
        return ["config.json", *["vocab.txt"] * (settings.vocabulary != FROM_CHECKOUT)]

    def reader(self, settings: SwinBertSettings) -> ClipReader:
        return ClipReader(settings, settings.resolution if settings.crop == "centre" else None)

    def script_reader(self, settings: SwinBertSettings) -> ClipReader:
        return ScriptReader(settings, self.reader(settings).size, data.script_frames)

    def export(self, run: Run, clips: Sequence[Clip]) -> None:
        data.export_clips(run.work, clips)
        link = run.work / _INITIAL_MODEL
        link.unlink(missing_ok=True)
        if run.weights is not None and _is_whole_model(Path(run.weights)):
            link.parent.mkdir(exist_ok=True)
            link.symlink_to(run.weights)

    def train(self, run: Run, clips: Sequence[Clip], checkout: Path | None, trainer: RunTrainer) -> None:
        assert checkout is not None
        settings = self.settings(run)
        options: dict[str, Any] = {
            "do_train": True,
            "train_yaml": run.work / data.DATA_SET,
            "num_train_epochs": trainer.epochs,
            "learning_rate": settings.learning_rate,
            "per_gpu_train_batch_size": settings.batch_size // settings.nproc // trainer.accumulation,
            "gradient_accumulation_steps": trainer.accumulation,
            "mams-gradient-scale": settings.gradient_scale,
            "mams-swin-weights": run.weights or NO_WEIGHTS,
        }
        if (run.work / _INITIAL_MODEL).exists():
            options |= {
                "mams-swin-weights": NO_WEIGHTS,
                "pretrained_checkpoint": run.work / _INITIAL_MODEL.parent,
                "transfer_method": 0,
                "att_mask_expansion": _MASK_EXPANSIONS[settings.mask_expansion],
            }
        run_script(checkout, SCRIPT, self._arguments(run, checkout, options), run.logs)

    @contextmanager
    def open(self, run: Run, checkout: Path | None) -> Iterator[Captioner]:
        assert checkout is not None
        with loaded_script(checkout, SCRIPT, self._arguments(run, checkout, {}), main=False) as script:
            script.shared_configs.shared_video_captioning_config()
            args = script.get_custom_args(script.shared_configs)
            script.check_arguments(args)
            swin, (bert, config, _) = script.get_swin_model(args), script.get_bert_model(args)
            model, hooks = script.VideoTransformer(args, config, swin, bert), getattr(script, HOOKS_NAME)
            model.freeze_backbone(args.freeze_backbone)
            hooks.attach(model)
            model.to(ranks.device())
            hooks.captioner.read = self.reader(self.settings(run)).read
            yield hooks.captioner

    def fit_to_upstream_weights(self, settings: SwinBertSettings, weights: Path) -> SwinBertSettings:
        """The released checkpoints differ in their frames, which the size of the learnable mask gives away."""
        if not _is_whole_model(weights):
            raise UserError(f"--weights {weights} is Video Swin's checkpoint, which cannot caption; give a model.bin")
        if (mask := read_weights(weights).get(MASK)) is None:
            return settings.model_copy(update={"learn_mask": False})
        slots = math.isqrt(len(mask)) // (settings.resolution // PIXELS_PER_TOKEN) ** 2
        return settings.model_copy(update={"frames": max(slots, 1) * FRAMES_PER_SLOT})

    def _arguments(self, run: Run, checkout: Path, of_task: dict[str, Any]) -> list[str]:
        settings = self.settings(run)
        options = {
            "model_name_or_path": run.assets,
            "tokenizer_name": checkout / CHECKOUT_BERT if settings.vocabulary == FROM_CHECKOUT else run.assets,
            "do_lower_case": True,
            "max_num_frames": settings.frames,
            "img_res": settings.resolution,
            "vidswin_size": "large" if settings.resolution == 384 else "base",  # Upstream insists; the sizes are ours.
            "mams-swin-width": settings.swin_width,
            "mams-swin-heads": settings.swin_heads,
            "mams-drop-path": settings.drop_path,
            "backbone_coef_lr": settings.swin_rate_factor,
            "use_checkpoint": settings.recompute_swin,
            "img_feature_dim": settings.feature_width,
            "hidden_size": settings.width,
            "intermediate_size": 4 * settings.width,
            "num_attention_heads": settings.heads,
            "num_hidden_layers": settings.layers,
            "drop_out": settings.dropout,
            "mams-attention-dropout": settings.dropout,
            "learn_mask_enabled": settings.learn_mask,
            "loss_sparse_w": settings.sparsity_weight,
            "max_seq_length": settings.max_words,
            "max_seq_a_length": settings.max_words,
            "mask_prob": settings.mask_prob,
            "max_masked_tokens": _MOST_MASKED_WORDS,
            "max_gen_length": settings.max_generated,
            "num_beams": settings.beams,
            "per_gpu_eval_batch_size": settings.eval_batch_size,
            "num_workers": settings.workers,
            "seed": run.seed,
            "output_dir": run.logs / "upstream",
        }
        return [
            *as_flags(options | read_overrides(run.assets) | of_task),
            *("--mams-swin-depths", *map(str, settings.swin_depths)),
            *("--mams-swin-window", *map(str, settings.swin_window)),
            "--mams-mend-transfer",
            *flags_for(run.method, run.mams),
        ]


def _is_whole_model(weights: Path) -> bool:
    """True of a SwinBERT checkpoint, and false of Video Swin's."""
    stored = read_weights(weights)
    if "state_dict" not in stored and "fc.weight" not in stored:
        raise UserError(f"--weights {weights} is neither Video Swin's checkpoint nor SwinBERT's; give {_KINETICS}")
    return "fc.weight" in stored


BACKBONE = SwinBertBackbone()
