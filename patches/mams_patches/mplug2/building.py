"""Building upstream's model without the parts that captioning never runs."""

import importlib
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from mams_patches.errors import UserError
from mams_patches.hooks import Hooks
from mams_patches.models.weights import account_for, read_weights
from mams_patches.mplug2 import clip
from mams_patches.upstream.stand_ins import bert_weights

_UNUSED = (
    "fusion_encoder.*",
    "text_encoder.embeddings.*",
    "text_decoder.*.latents",
    "*.intermediate_vision.*",
    "*.output_vision.*",
    "visual_encoder.visual.proj",
    "visual_encoder.[!v]*",  # CLIP's text tower
)
_NOT_IN_BERT = ("*.crossattention.*", "*.latents", "*_vision.*", "*.position_ids", "cls.*")
# Upstream takes the layers that it has room for, and the embeddings only for the decoder.
_LEFT_OVER = ("*encoder.layer.*", "embeddings.*", "*pooler.*", "cls.*")


@dataclass(frozen=True)
class Start:
    """What the model is built from. The rest is random, for training from scratch or for a checkpoint to fill."""

    vision_layers: int | None = None
    clip: Path | None = None
    clip_positions: bool = False
    encoder_bert: str | None = None
    decoder_bert: str | None = None


def build_model(config: Mapping[str, Any], tokenizer: Any, start: Start) -> Any:
    modeling = importlib.import_module("models.modeling_mplug2")
    positions = []

    def load_clip(model_path: str, *, jit: bool, **options: Any) -> tuple[Any, None]:
        if start.clip is None:
            assert start.vision_layers is not None
            return clip.random_clip(start.vision_layers, **options), None
        model, discarded = clip.pretrained_clip(start.clip, **options)
        positions.append(discarded)
        if (width := discarded.shape[1]) != config["vision_width"]:
            raise UserError(f"{start.clip} has width {width}, not {config['vision_width']}; set vision_width={width}")
        if start.vision_layers not in (None, layers := model.visual.transformer.layers):
            raise UserError(f"{start.clip} has {layers} layers, not {start.vision_layers}; set vision_layers={layers}")
        return model, None

    def text_encoder(source: str, *, config: Any, **options: Any) -> Any:
        with Hooks() as hooks:
            hooks.wrap(modeling, "BertLayer", _universal_layers_only)
            model = modeling.BertModel(config, **options)
        del model.embeddings
        return _finished(model, start.encoder_bert)

    def text_decoder(source: str, *, config: Any) -> Any:
        model = modeling.BertPrefixModel(config)
        for layer in model.bert.encoder.layer:
            if layer.has_latent:
                del layer.latents
        return _finished(model, start.decoder_bert)

    with Hooks() as hooks:
        hooks.replace(importlib.import_module("models.clip_video"), "load", load_clip)
        hooks.replace(modeling.BertModel, "from_pretrained", text_encoder)
        hooks.replace(modeling.BertPrefixModel, "from_pretrained", text_decoder)
        hooks.replace(modeling.FusionModel, "from_pretrained", lambda *args, **kwargs: None)
        model = importlib.import_module("models.model_video_caption_mplug").MPLUG2(config=config, tokenizer=tokenizer)
    visual = model.visual_encoder.visual
    del visual.proj
    model.visual_encoder = nn.ModuleDict({"visual": visual})
    if start.clip_positions and positions:
        with torch.no_grad():
            visual.positional_embedding.copy_(positions[0])
    return model


def unused_tensors(model: Any) -> list[str]:
    """Patterns of the tensors that upstream's full model has and `model` has not."""
    layers = enumerate(model.text_encoder.encoder.layer)
    return [*_UNUSED, *(f"text_encoder.encoder.layer.{n}.*" for n, layer in layers if isinstance(layer, nn.Identity))]


def _universal_layers_only(original: Callable[..., nn.Module], config: Any, number: int) -> nn.Module:
    """The others keep their places, so that the names stay upstream's."""
    return original(config, number) if number >= config.num_hidden_layers - config.num_uni_layer else nn.Identity()


def _finished(model: Any, bert: str | None) -> Any:
    for layer in list(model.modules()):
        if hasattr(layer, "intermediate_vision"):
            del layer.intermediate_vision, layer.output_vision
    if bert is not None:
        load_bert(model, bert)
    return model


def load_bert(model: Any, source: str) -> None:
    """A Hugging Face BERT's weights, into upstream's text encoder or decoder."""
    prefix = "bert." if hasattr(model, "bert") else ""
    state = {}
    for name, tensor in read_weights(bert_weights(source)).items():
        name = re.sub(r"\.beta$", ".bias", re.sub(r"\.gamma$", ".weight", name)).removeprefix("bert.")
        state[name if name.startswith("cls.") else prefix + name] = tensor
    account_for(model, state, f"{source}, for {type(model).__name__},", may_lack=_NOT_IN_BERT, may_add=_LEFT_OVER)
    model.load_state_dict(state, strict=False)
