"""The vocabulary and the folders that UniVL builds its model from: a run's four, or a Hugging Face BERT."""

import hashlib
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mams_patches.data.manifest import Clip
from mams_patches.files import atomic_path, cache_dir, hold_cache, write_json
from mams_patches.models.text import write_vocabulary
from mams_patches.models.weights import read_weights, save_with_torch
from mams_patches.univl.settings import POSITIONS, UniVLSettings
from mams_patches.upstream.stand_ins import bert_file, bert_weights

PARTS = ("bert", "visual", "cross", "decoder")


def write_assets(settings: UniVLSettings, clips: Sequence[Clip], assets: Path) -> None:
    texts = (text for clip in clips for text in (*clip.captions, clip.transcript or ""))
    words = write_vocabulary(assets / "bert" / "vocab.txt", settings.vocabulary, texts, settings.vocabulary_words)
    shared = {
        "hidden_size": settings.width,
        "intermediate_size": 4 * settings.width,
        "num_attention_heads": settings.heads,
        "hidden_dropout_prob": settings.dropout,
        "attention_probs_dropout_prob": settings.dropout,
    }
    # The rest are the defaults of upstream's classes, and the layer counts are flags.
    own: dict[str, dict[str, Any]] = {
        "bert": {"vocab_size": words, "max_position_embeddings": POSITIONS},
        "visual": {"vocab_size": settings.feature_width, "max_position_embeddings": POSITIONS},
        "cross": {"vocab_size": settings.width, "max_position_embeddings": 2 * POSITIONS},
        "decoder": {"vocab_size": words, "max_target_embeddings": POSITIONS},
    }
    for part in PARTS:
        write_json(assets / part / f"{part}_config.json", shared | own[part])


def bert_folder(name: str, modules: Path, *, with_weights: bool) -> str:
    """What to pass for `--bert_model name`, in place of UniVL's download from S3.

    UniVL looks in its `modules` folder first, then at the name itself.
    """
    source = next((str(place.resolve()) for place in (modules / name, Path(name)) if place.exists()), name)
    if Path(source).is_file() or (Path(source) / "bert_config.json").is_file():
        return name
    files = {"vocab.txt": bert_file(source, "vocab.txt"), "bert_config.json": bert_file(source, "config.json")}
    if with_weights:
        files["pytorch_model.bin"] = bert_weights(source)
    identity = [(str(file.resolve()), file.stat().st_mtime_ns) for file in files.values()]
    folder = cache_dir() / "univl-bert" / hashlib.sha256(repr(identity).encode()).hexdigest()[:16]
    hold_cache()
    for target, file in files.items():
        if (folder / target).is_file():
            continue
        if file.suffix == ".safetensors":
            save_with_torch(read_weights(file), folder / target)
        else:
            with atomic_path(folder / target) as partial:
                shutil.copyfile(file, partial)
    return str(folder.resolve())
