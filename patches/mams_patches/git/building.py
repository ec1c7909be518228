"""Building a GIT model: from settings, or from a pretrained one on the hub or in a folder."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import GitConfig, GitForCausalLM

from mams_patches.attached.folder import CONFIG_FILE, WEIGHTS_FILE
from mams_patches.data.manifest import Clip
from mams_patches.errors import UserError
from mams_patches.git.published import read_pretrained
from mams_patches.git.settings import GitSettings
from mams_patches.models.hub import model_file, read_model_json, require_transformers
from mams_patches.models.text.checking import warn_of_changed, warn_of_cut
from mams_patches.models.text.spelling import Spelling
from mams_patches.models.text.tokenizing import ExactTokenizer, read_tokenizer, write_exact_vocabulary
from mams_patches.models.vocabulary import VOCABULARY, write_vocabulary
from mams_patches.models.weights import MAMS_PREFIX, read_weights

log = logging.getLogger(__name__)
_MOST_FITTED_TOKENS = 128


def write_assets(settings: GitSettings, clips: Sequence[Clip], pretrained: str | None, folder: Path) -> GitSettings:
    require_transformers()
    captions = (caption for clip in clips for caption in clip.captions)
    if pretrained is None:
        words = write_exact_vocabulary(folder, captions, settings.vocabulary_words)
        config = _config_from(settings, words)
    else:
        if Path(pretrained).is_file():  # Its config.json and vocab.txt lie beside it.
            pretrained = str(Path(pretrained).parent)
        config = _pretrained_config(pretrained)
        write_vocabulary(folder / VOCABULARY, pretrained, captions, settings.vocabulary_words)
        if spelling := Spelling.read(Path(pretrained)):
            spelling.write(folder)
        # No recipe names the pixels' normalisation, so it is set only where the user chose it.
        chosen = settings.model_dump(include=settings.model_fields_set & {"pixel_mean", "pixel_std"})
        settings = settings.model_copy(update=_settings_of(config, pretrained) | chosen)
    config.save_pretrained(folder)
    return settings


def fit_to_captions(settings: GitSettings, captions: Sequence[str], assets: Path, may_lengthen: bool) -> GitSettings:
    if not (is_exact := isinstance(read_tokenizer(assets), ExactTokenizer)):
        Spelling.learn(captions).write(assets)
    tokenizer = read_tokenizer(assets)
    ids = {caption: tokenizer.encode(caption) for caption in dict.fromkeys(captions)}
    lengths, room = [len(ids[caption]) for caption in captions], settings.max_words
    if may_lengthen and is_exact:
        room = max(room, min(max(lengths), _MOST_FITTED_TOKENS))
    warn_of_cut(lengths, room, room)
    warn_of_changed(
        captions,
        lambda caption: tokenizer.decode(ids[caption]),
        "The vocabulary comes with the weights. Use --backbone smolvlm, or --size tiny without --weights.",
    )
    return settings.model_copy(update={"max_words": room})


def build_model(settings: GitSettings, assets: Path) -> Any:
    require_transformers()
    config = GitConfig.from_json_file(assets / "config.json")
    config.num_image_with_embedding = settings.frames
    config.hidden_dropout_prob = config.attention_probs_dropout_prob = settings.dropout
    return GitForCausalLM(config)


def initial_weights(source: str, frames: int) -> dict[str, torch.Tensor]:
    """With MAMS's, if `source` is a folder that `save` wrote."""
    state = read_pretrained(source, frames)
    if (Path(source) / CONFIG_FILE).is_file():
        state |= {MAMS_PREFIX + name: tensor for name, tensor in read_weights(Path(source) / WEIGHTS_FILE).items()}
    return state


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
