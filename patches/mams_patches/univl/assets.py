"""The vocabulary and the four configuration folders that UniVL builds its model from."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mams_patches.data.manifest import Clip
from mams_patches.files import write_json
from mams_patches.models.vocabulary import write_vocabulary
from mams_patches.univl.settings import POSITIONS, UniVLSettings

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
