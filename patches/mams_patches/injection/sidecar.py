"""The file that a patched script leaves beside each checkpoint, with what its tensors do not tell."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from mams_core import MamsConfig
from mams_patches.errors import UserError
from mams_patches.files import read_record, write_text

FORMAT = 1
_KINDS: dict[str, Any] = {"mams": dict | None, "arguments": dict, "configs": dict, "vocabulary": list}


def sidecar_of(checkpoint: Path) -> Path:
    return checkpoint.with_name(f"{checkpoint.name}.mams.json")


def write_sidecar(
    checkpoint: Path,
    config: MamsConfig | None,
    arguments: Mapping[str, Any],
    configs: Mapping[str, Mapping[str, Any]],
    vocabulary: Mapping[str, int],
) -> None:
    """`arguments` are the script's, and `configs` those of the model's transformers, by name."""
    tokens = {index: token for token, index in vocabulary.items()}
    record = {
        "format": FORMAT,
        "mams": config and asdict(config),
        "arguments": dict(arguments),
        "configs": configs,
        # A token that a vocab.txt lists twice leaves a gap.
        "vocabulary": [tokens.get(index, "[UNK]") for index in range(max(tokens) + 1)],
    }
    write_text(sidecar_of(checkpoint), json.dumps(record, indent=2, default=str) + "\n")


def read_sidecar(checkpoint: Path) -> dict[str, Any]:
    """Empty if there is none."""
    if not (path := sidecar_of(checkpoint)).is_file():
        return {}
    record = read_record(path, FORMAT)
    for key in (key for key, kind in _KINDS.items() if key not in record or not isinstance(record[key], kind)):
        raise UserError(f"{path} is damaged: it has no valid {key!r}; restore it, or delete it")
    return record
