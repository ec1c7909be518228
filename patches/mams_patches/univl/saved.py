"""The settings of a `pytorch_model.bin.N` that upstream's script saved."""

import re
from pathlib import Path
from typing import Any

from mams_patches.files import write_json
from mams_patches.training.settings import parse_value
from mams_patches.univl.assets import PARTS
from mams_patches.upstream.saved import SavedModel, write_overrides

_STACKS = {part: f"{part}.{'decoder' if part == 'decoder' else 'encoder'}.layer" for part in PARTS}


def read_saved(saved: SavedModel, checkout: Path, assets: Path) -> None:
    args = saved.arguments = saved.arguments or _logged_arguments(saved.path)
    words, width = saved.shape("bert.embeddings.word_embeddings.weight")
    feature_width = saved.shape("visual.embeddings.word_embeddings.weight")[1]
    shapes = {part: _shapes(saved, part) for part in PARTS}
    depths = {f"{'text' if part == 'bert' else part}_layers": saved.depth(stack) for part, stack in _STACKS.items()}
    saved.fix(width=width, feature_width=feature_width, **depths)
    saved.take(max_words=args.get("max_words"))
    saved.find_frames(args.get("max_frames"))
    if args.get("datatype") == "msrvtt":  # That loader gives the text encoder no words.
        saved.take(missing_transcript="")
    saved.assume(missing_transcript="NONE")

    folders = {part: _folders(args.get(f"{part}_model"), checkout) for part in PARTS}
    configs = {
        part: saved.config(part, (each / name for each in places for name in (f"{part}_config.json", "config.json")))
        for part, places in folders.items()
    }
    given_heads = saved.settings.get("heads")
    saved.find_heads(configs["bert"].get("num_attention_heads"))
    saved.require("frames", "max_words", "heads")
    saved.write_vocabulary(assets / "bert" / "vocab.txt", words, folders["bert"])
    inputs = {"bert": words, "visual": feature_width, "cross": width, "decoder": words}
    for part, config in configs.items():
        heads = given_heads or config.get("num_attention_heads") or saved.settings["heads"]
        sizes = shapes[part] | {"vocab_size": inputs[part], "num_attention_heads": heads}
        write_json(assets / part / f"{part}_config.json", config | sizes)
    write_overrides(assets, {"do_lower_case": args.get("do_lower_case", True)})


def _shapes(saved: SavedModel, part: str) -> dict[str, int]:
    inner, width = saved.shape(f"{_STACKS[part]}.0.intermediate.dense.weight")
    name = "max_target_embeddings" if part == "decoder" else "max_position_embeddings"
    positions = saved.shape(f"{part}.embeddings.position_embeddings.weight")[0]
    return {"hidden_size": width, "intermediate_size": inner, name: positions}


def _folders(name: object, checkout: Path) -> list[Path]:
    return [] if name is None else [checkout / "modules" / str(name), checkout / str(name)]


def _logged_arguments(checkpoint: Path) -> dict[str, Any]:
    """Every start of the script adds its arguments to log.txt. These are of the last one that saved `checkpoint`."""
    if not (log := checkpoint.with_name("log.txt")).is_file():
        return {}
    starts = log.read_text(encoding="utf-8", errors="replace").split("Effective parameters:")
    saving = [text for text in starts if re.search(rf"Model saved to .*{re.escape(checkpoint.name)} *$", text, re.M)]
    # A checkpoint that was renamed is taken to come from the last training.
    chosen = saving or [text for text in starts if "Model saved to" in text] or [""]
    return {name: parse_value(value.strip()) for name, value in re.findall(r"<<< (\w+): (.*)", chosen[-1])}
