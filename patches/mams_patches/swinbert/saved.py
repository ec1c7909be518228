"""The settings of a `model.bin` that upstream's script saved."""

import math
from pathlib import Path
from typing import Any

from mams_patches.errors import UserError
from mams_patches.files import write_json
from mams_patches.models.hub import read_model_json
from mams_patches.models.text import BERT_WORDS
from mams_patches.swinbert.settings import CHECKOUT_BERT, FRAMES_PER_SLOT, PIXELS_PER_TOKEN, STAGES
from mams_patches.swinbert.weights import MASK
from mams_patches.upstream.saved import SavedModel, write_overrides

_BERT, _ATTENTION = "trans_encoder.bert", "swin.backbone.layers.0.blocks.0.attn"
# These change a caption, and a run has no setting for them.
_KEPT_FLAGS = ("sparse_mask_soft2hard", "grid_feat", "length_penalty", "repetition_penalty", "max_seq_length")


def read_saved(saved: SavedModel, checkout: Path, assets: Path) -> None:
    output = saved.path.parent.parent
    if not saved.arguments and (record := output / "log" / "args.json").is_file():
        saved.arguments = read_model_json(record)
    args = saved.arguments
    for flag in (flag for flag in ("use_asr", "add_od_labels") if args.get(flag)):
        raise UserError(f"{saved.path} was trained with --{flag}, whose text only upstream's own script supplies")

    words, width = saved.shape(f"{_BERT}.embeddings.word_embeddings.weight")
    saved.fix(
        swin_width=saved.shape("swin.backbone.patch_embed.proj.weight")[0],
        swin_heads=saved.shape(f"{_ATTENTION}.relative_position_bias_table")[1],
        swin_depths=tuple(saved.depth(f"swin.backbone.layers.{stage}.blocks") for stage in range(STAGES)),
        feature_width=saved.shape("fc.weight")[0],
        width=width,
        layers=saved.depth(f"{_BERT}.encoder.layer"),
        learn_mask=MASK in saved.tensors,
    )
    saved.take(
        swin_window=args.get("mams_swin_window") or _square_window(saved),
        resolution=args.get("img_res"),
        max_words=args.get("max_seq_a_length"),
        max_generated=args.get("max_gen_length"),
        beams=args.get("num_beams"),
    )
    saved.assume(resolution=224, max_generated=20, beams=1)
    saved.find_frames(args.get("max_num_frames"))
    if MASK in saved.tensors and isinstance(resolution := saved.settings["resolution"], int):
        slots = math.isqrt(saved.shape(MASK)[0]) // max(resolution // PIXELS_PER_TOKEN, 1) ** 2
        saved.take(frames=slots * FRAMES_PER_SLOT or None)

    named = [checkout / args[flag] for flag in ("config_name", "model_name_or_path") if args.get(flag)]
    config = saved.config("bert", (place / "config.json" if place.is_dir() else place for place in named))
    saved.find_heads(max(int(args.get("num_attention_heads") or 0), 0) or config.get("num_attention_heads"))
    saved.require("frames", "heads", "swin_window")
    named = [checkout / args[flag] for flag in ("tokenizer_name", "model_name_or_path") if args.get(flag)]
    published = [checkout / CHECKOUT_BERT] if words == BERT_WORDS else []
    saved.write_vocabulary(assets / "vocab.txt", words, [output / "tokenizer", *named, *published])
    positions = saved.shape(f"{_BERT}.embeddings.position_embeddings.weight")[0]
    write_json(assets / "config.json", config | {"vocab_size": words, "max_position_embeddings": positions})
    overrides: dict[str, Any] = {flag: args[flag] for flag in _KEPT_FLAGS if flag in args}
    overrides["intermediate_size"] = saved.shape(f"{_BERT}.encoder.layer.0.intermediate.dense.weight")[0]
    write_overrides(assets, overrides)


def _square_window(saved: SavedModel) -> tuple[int, int, int] | None:
    """A window has an index for each pair of its places, and a bias for each offset between two."""
    places, offsets = (saved.shape(f"{_ATTENTION}.relative_position_{name}")[0] for name in ("index", "bias_table"))
    windows = ((places // side**2, side, side) for side in range(1, math.isqrt(places) + 1) if places % side**2 == 0)
    return next((window for window in windows if math.prod(2 * size - 1 for size in window) == offsets), None)
