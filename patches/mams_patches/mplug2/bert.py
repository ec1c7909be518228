"""A Hugging Face BERT's weights, in upstream's text encoder and decoder."""

import re
from pathlib import Path
from typing import Any

from mams_patches.models.vocabulary import model_file
from mams_patches.models.weights import account_for, read_weights

_NOT_IN_BERT = ("*.crossattention.*", "*.latents", "*_vision.*", "*.position_ids", "cls.*")
# Upstream takes the layers that it has room for, and the embeddings only for the decoder.
_LEFT_OVER = ("*encoder.layer.*", "embeddings.*", "*pooler.*", "cls.*")


def bert_file(source: str, name: str) -> Path:
    is_old_hub_name = source.startswith("bert-") and not Path(source).exists()
    return model_file(f"google-bert/{source}" if is_old_hub_name else source, name)


def weights_file(source: str) -> Path:
    is_pickled = (Path(source) / "pytorch_model.bin").is_file()
    return bert_file(source, "pytorch_model.bin" if is_pickled else "model.safetensors")


def load_bert(model: Any, source: str) -> None:
    prefix = "bert." if hasattr(model, "bert") else ""
    state = {}
    for name, tensor in read_weights(weights_file(source)).items():
        name = re.sub(r"\.beta$", ".bias", re.sub(r"\.gamma$", ".weight", name)).removeprefix("bert.")
        state[name if name.startswith("cls.") else prefix + name] = tensor
    account_for(model, state, f"{source}, for {type(model).__name__},", may_lack=_NOT_IN_BERT, may_add=_LEFT_OVER)
    model.load_state_dict(state, strict=False)
