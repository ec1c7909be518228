"""A Hugging Face BERT's weights, in upstream's text encoder and decoder."""

import re
from typing import Any

from mams_patches.injection.stand_ins.downloads import bert_weights
from mams_patches.models.weights import account_for, read_weights

_NOT_IN_BERT = ("*.crossattention.*", "*.latents", "*_vision.*", "*.position_ids", "cls.*")
# Upstream takes the layers that it has room for, and the embeddings only for the decoder.
_LEFT_OVER = ("*encoder.layer.*", "embeddings.*", "*pooler.*", "cls.*")


def load_bert(model: Any, source: str) -> None:
    prefix = "bert." if hasattr(model, "bert") else ""
    state = {}
    for name, tensor in read_weights(bert_weights(source)).items():
        name = re.sub(r"\.beta$", ".bias", re.sub(r"\.gamma$", ".weight", name)).removeprefix("bert.")
        state[name if name.startswith("cls.") else prefix + name] = tensor
    account_for(model, state, f"{source}, for {type(model).__name__},", may_lack=_NOT_IN_BERT, may_add=_LEFT_OVER)
    model.load_state_dict(state, strict=False)
