"""Upstream's checkpoints and ours: their settings, and upstream's loading with every tensor accounted for."""

import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mams_patches.errors import UserError
from mams_patches.hooks import Hooks
from mams_patches.models.captioner import Captioner
from mams_patches.models.text import VOCABULARY
from mams_patches.models.weights import account_for, read_weights, restore_mams, without_mams
from mams_patches.mplug2.building import unused_tensors
from mams_patches.mplug2.clip import is_archive
from mams_patches.mplug2.compat import load_yaml
from mams_patches.mplug2.configuration import CONFIG
from mams_patches.upstream.saved import SavedModel, write_overrides

PRETRAINED_URL = "http://tjfd2.oss-cn-zhangjiakou.aliyuncs.com/mplug2/mPLUG2_Pretrain.pth"
_POSITIONS = "visual_encoder.visual.positional_embedding"
# Momentum copies, queues and heads, as ALBEF names them; mPLUG-2 derives from it, but its pretraining is unpublished.
_PRETRAINING = (
    *("*_m.*", "*_queue", "queue_ptr", "temp"),
    *("vision_proj.*", "text_proj.*", "itm_head.*", "text_encoder.cls.*"),
)
_VISION, _DECODER = "visual_encoder.visual", "text_decoder.bert"
_USUAL = {"prompt": "a video of", "beam_size": 5, "min_length": 4, "max_length": 20}


class ScriptCheckpoint:
    def __init__(self, path: Path) -> None:
        if not path.is_file():
            raise UserError(f"{path} is not a file; upstream's pretrained checkpoint is {PRETRAINED_URL}")
        if is_archive(path):
            raise UserError(f"{path} is a TorchScript archive, which can run code; run `mams convert-clip` on it first")
        stored: dict[str, Any] = read_weights(path)
        self.path, self.state = path, stored.get("model", stored.get("module", stored))
        if not isinstance(self.state, dict) or _POSITIONS not in self.state:
            raise UserError(f"{path} is not an mPLUG-2 checkpoint; upstream's pretrained one is {PRETRAINED_URL}")

    @property
    def vision_layers(self) -> int:
        return sum(name.startswith("visual_encoder.visual.") and "in_proj_weight" in name for name in self.state)

    def hand_to_script(self, hooks: Hooks, captioner: Captioner, ignored: str, *, from_baseline: bool) -> None:
        """While `hooks` last, the script reads this state, resizes and renames it as ever, and loads it strictly."""
        model, patterns = captioner.model, [pattern.strip() for pattern in ignored.split(",")]
        may_lack = ("*.position_ids", *patterns)
        may_add = (*unused_tensors(model), *_PRETRAINING, *patterns)

        def load_state_dict(original: Callable[..., Any], state: Mapping[str, Tensor], strict: bool) -> str:
            account_for(model, state, self.path, may_lack=may_lack, may_add=may_add, mams_apart=True)
            original(without_mams(state), strict=strict)
            restore_mams(captioner.mams, state, self.path, from_baseline=from_baseline)
            return "every tensor is accounted for"  # The script prints this.

        hooks.replace(torch, "load", lambda path, map_location: {"model": self.state})
        hooks.wrap(model, "load_state_dict", load_state_dict)
        hooks.callback(self.state.clear)  # The script would hold these gigabytes until it ends.


def read_saved(saved: SavedModel, checkout: Path, assets: Path) -> None:
    config = _script_config(saved)
    vision_width, _, kernel_frames, patch, _ = saved.shape(f"{_VISION}.conv1.weight")
    words, width = saved.shape(f"{_DECODER}.embeddings.word_embeddings.weight")
    saved.fix(
        image_size=math.isqrt(saved.shape(f"{_VISION}.positional_embedding")[-2] - 1) * patch,
        vision_width=vision_width,
        vision_layers=saved.depth(f"{_VISION}.transformer.resblocks"),
        width=width,
        text_layers=saved.depth("text_encoder.encoder.layer"),
        decoder_layers=saved.depth(f"{_DECODER}.encoder.layer"),
    )
    saved.take(**{name: config.get(name) for name in _USUAL}, gradient_checkpointing=False)
    saved.take(**{name: saved.arguments.get(f"mams_{name}") for name in ("fix_prompt", "ignore_weights")})
    if any(name.startswith("fusion_encoder.") for name in saved.tensors):  # Only the unpatched script builds it.
        saved.take(fix_prompt=False)
    saved.assume(**_USUAL, fix_prompt=False)
    saved.find_frames(config.get("model_num_frames"))
    bert = saved.config("bert", [checkout / config["bert_config"]] if "bert_config" in config else [])
    saved.find_heads(bert.pop("num_attention_heads", None))
    saved.require("frames", "heads")
    saved.write_vocabulary(assets / VOCABULARY, words, [checkout / config.get("text_encoder", "bert-base-uncased")])

    bert |= {
        "vocab_size": words,
        "intermediate_size": saved.shape(f"{_DECODER}.encoder.layer.0.intermediate.dense.weight")[0],
        "max_position_embeddings": saved.shape(f"{_DECODER}.embeddings.position_embeddings.weight")[0],
        "gradient_checkpointing": False,
    }
    vision = {
        "clip_name": "ViT-B-16" if patch == 16 else f"ViT-L-{patch}",
        "temporal_downsampling": kernel_frames > 1,
        "temporal_stride": config.get("temporal_stride", 2),
    }
    write_overrides(assets, {"bert": bert, "config": vision})


def _script_config(saved: SavedModel) -> dict[str, Any]:
    """The checkpoint's own copy comes first, because an evaluation in the same folder rewrites config.yaml."""
    config: Any = saved.stored.get("config")
    if isinstance(config, dict):
        return config
    if not (path := saved.path.with_name(CONFIG)).is_file():
        return {}
    try:
        return dict(load_yaml(path.open("rb")))
    except Exception as error:  # ruamel's own errors, or those of a document that is no mapping
        raise UserError(f"{path} is not the script's configuration ({type(error).__name__}); restore it") from error
