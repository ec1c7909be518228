"""A run's settings as upstream's two configuration files, and its schedule."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mams_patches.files import write_json
from mams_patches.models.text import VOCABULARY
from mams_patches.mplug2.compat import dump_yaml
from mams_patches.mplug2.settings import PATCH, POSITIONS, MPlug2Settings
from mams_patches.upstream.flags import as_flags
from mams_patches.upstream.saved import read_overrides

CONFIG = "config.yaml"
_FLAGS = ("beam_size", "min_length", "max_length", "text_encoder", "text_decoder")
"""The entries that the script overwrites with its flags."""
_LEAST_RATE = 1e-6
BATCHES_PER_UPDATE = 2
_DIP_EVERY = 100


def write_config(
    folder: Path, settings: MPlug2Settings, assets: Path, annotations: Path, epochs: int
) -> dict[str, Any]:
    words = (assets / VOCABULARY).read_bytes().count(b"\n")
    overrides = read_overrides(assets)
    write_json(folder / "bert.json", _bert_config(settings, words) | overrides.get("bert", {}))
    rate, vision_rate = settings.learning_rate, settings.learning_rate * settings.vision_rate_factor
    least_rate = min(_LEAST_RATE, rate, vision_rate)
    config = {
        "bert_config": str(folder / "bert.json"),
        "text_encoder": str(assets),
        "text_decoder": str(assets),
        "clip_name": f"ViT-L-{PATCH}",
        "vision_width": settings.vision_width,
        "image_res": settings.image_size,
        "model_num_frames": settings.frames,
        "use_checkpoint": settings.gradient_checkpointing,
        "prompt": settings.prompt,
        "eos": "[SEP]",
        "alpha": 0,  # The loop reads it, and the model ignores it.
        "beam_size": settings.beam_size,
        "min_length": settings.min_length,
        "max_length": settings.max_length,
        "train_file": str(annotations),
        "test_file": os.devnull,  # `mams train` validates by itself, and never on the split that it reports.
        "video_root": str(folder),
        "batch_size_train": settings.batch_size // settings.nproc // settings.accumulation,
        "batch_size_test": settings.eval_batch_size,
        "optimizer": {"lr1": rate, "lr2": vision_rate, "weight_decay": settings.weight_decay},
        "schedular": {
            "sched": "cosine_step",
            "epochs": epochs,
            "warmup_epochs": settings.warmup_steps * BATCHES_PER_UPDATE,
            "warmup_lr": least_rate,
            "min_lr": least_rate,
            "decay_rate": 1,
            "cooldown_epochs": 0,
        },
        **overrides.get("config", {}),
    }
    dump_yaml(config, (folder / CONFIG).open("w", encoding="utf-8"))
    return config


def script_arguments(config: Mapping[str, Any], settings: MPlug2Settings, options: Mapping[str, Any]) -> list[str]:
    flags = as_flags({**{name: config[name] for name in _FLAGS}, **options})
    return [*flags, "--do_two_optim", *["--no_randaug"] * (not settings.randaug)]


def _bert_config(settings: MPlug2Settings, words: int) -> dict[str, Any]:
    """The rest are the defaults of `BertConfig`."""
    return {
        "vocab_size": words,
        "max_position_embeddings": POSITIONS,
        "hidden_size": settings.width,
        "encoder_width": settings.width,
        "intermediate_size": 4 * settings.width,
        "num_attention_heads": settings.heads,
        "text_encoder_layers": settings.text_layers,
        "num_uni_layer": 2,
        "text_decode_layers": settings.decoder_layers,
        "hidden_dropout_prob": settings.dropout,
        "attention_probs_dropout_prob": settings.dropout,
        "gradient_checkpointing": settings.gradient_checkpointing,
        "use_cache": False,
    }


def schedule_position(update: int, per_epoch: int, warmup_steps: int, *, dips: bool) -> int:
    """What upstream's loop last gave its scheduler before the update that follows `update` earlier ones.

    Upstream's schedule counts micro-batches. Under `mams train`, it counts as upstream's own command does, which
    accumulates twice. So an update gets the same rate whatever the ranks and the accumulation are.
    """
    batch = update * BATCHES_PER_UPDATE
    hundreds, rest = divmod(batch, _DIP_EVERY)
    is_dip = dips and update < per_epoch and not rest and hundreds <= warmup_steps * BATCHES_PER_UPDATE
    return hundreds if is_dip else batch
