"""The settings of a `checkpoint_NN.pth` that upstream's script saved."""

import math
from pathlib import Path
from typing import Any

from mams_patches.errors import UserError
from mams_patches.injection.saved import SavedModel, write_overrides
from mams_patches.mplug2.compat import load_yaml
from mams_patches.mplug2.configuration import CONFIG, VOCABULARY

_VISION, _DECODER = "visual_encoder.visual", "text_decoder.bert"
_USUAL = {"prompt": "a video of", "beam_size": 5, "min_length": 4, "max_length": 20}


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
