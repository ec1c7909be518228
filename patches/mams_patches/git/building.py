"""Building a GIT model: from settings, or from a pretrained one on the hub or in a folder."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import GitConfig, GitForCausalLM

from mams_patches.data.manifest import Clip
from mams_patches.errors import UserError
from mams_patches.git.api import CONFIG_FILE, WEIGHTS_FILE
from mams_patches.git.settings import GitSettings
from mams_patches.models.hub import model_file, read_model_json
from mams_patches.models.vocabulary import FROM_CAPTIONS, write_vocabulary
from mams_patches.models.weights import MAMS_PREFIX, read_weights

log = logging.getLogger(__name__)
VOCABULARY = "vocab.txt"
_TEMPORAL = "git.img_temporal_embedding."


def write_assets(settings: GitSettings, clips: Sequence[Clip], pretrained: str | None, folder: Path) -> GitSettings:
    captions = (caption for clip in clips for caption in clip.captions)
    if pretrained is None:
        words = write_vocabulary(folder / VOCABULARY, FROM_CAPTIONS, captions, settings.vocabulary_words)
        config = _config_from(settings, words)
    else:
        config = _pretrained_config(pretrained)
        write_vocabulary(folder / VOCABULARY, pretrained, captions, settings.vocabulary_words)
        settings = settings.model_copy(update=_settings_of(config, pretrained))
    config.save_pretrained(folder)
    return settings


def build_model(settings: GitSettings, assets: Path) -> Any:
    config = GitConfig.from_json_file(assets / "config.json")
    config.num_image_with_embedding = settings.frames
    config.hidden_dropout_prob = config.attention_probs_dropout_prob = settings.dropout
    return GitForCausalLM(config)


def initial_weights(source: str, frames: int) -> dict[str, torch.Tensor]:
    """The weights of a checkpoint file, a model folder or a hub model, with a temporal embedding for each frame."""
    if Path(source).is_file():
        state = read_weights(Path(source))
    else:
        try:
            model, loading = GitForCausalLM.from_pretrained(source, dtype=torch.float32, output_loading_info=True)
        except OSError as error:
            raise UserError(f"cannot load the weights of {source}: {str(error).splitlines()[0]}") from error
        if missing := sorted(loading["missing_keys"]):
            raise UserError(f"{source} lacks {len(missing)} of GIT's tensors, such as {missing[0]}")
        state = dict(model.state_dict())
        if (Path(source) / CONFIG_FILE).is_file():
            state |= {MAMS_PREFIX + name: tensor for name, tensor in read_weights(Path(source) / WEIGHTS_FILE).items()}
    known = [state.pop(f"{_TEMPORAL}{index}") for index in range(sum(name.startswith(_TEMPORAL) for name in state))]
    if len(known) != frames:
        log.info("%s has temporal embeddings for %d frames; spreading them over %d", source, len(known), frames)
    known = known or [torch.zeros(1, 1, state["git.visual_projection.visual_projection.0.weight"].shape[1])]
    return state | {f"{_TEMPORAL}{index}": known[index * len(known) // frames] for index in range(frames)}


def _config_from(settings: GitSettings, words: int) -> Any:
    shape = {
        "hidden_size": settings.width,
        "intermediate_size": 4 * settings.width,
        "num_attention_heads": settings.heads,
        "initializer_range": settings.initial_scale,
    }
    picture = {"image_size": settings.image_size, "patch_size": settings.patch_size}
    vision = {**shape, **picture, "num_hidden_layers": settings.vision_layers}
    return GitConfig(vision_config=vision, vocab_size=words, num_hidden_layers=settings.layers, **shape)


def _pretrained_config(source: str) -> Any:
    stated = read_model_json(model_file(source, "config.json"))
    if stated.get("model_type") != "git":
        raise UserError(f"{source} is a {stated.get('model_type')} model; the git backbone needs a GIT one")
    return GitConfig.from_dict(stated)


def _settings_of(config: Any, source: str) -> dict[str, Any]:
    found = {
        "image_size": config.vision_config.image_size,
        "patch_size": config.vision_config.patch_size,
        "vision_layers": config.vision_config.num_hidden_layers,
        "width": config.hidden_size,
        "heads": config.num_attention_heads,
        "layers": config.num_hidden_layers,
        "from_scratch": False,
    }
    try:
        processor = read_model_json(model_file(source, "preprocessor_config.json"))
        return found | {"pixel_mean": tuple(processor["image_mean"]), "pixel_std": tuple(processor["image_std"])}
    except (UserError, KeyError):
        log.warning("warning: %s does not say how to normalise pixels; using pixel_mean and pixel_std", source)
        return found
