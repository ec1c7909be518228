"""Building a GIT model: from settings, or from a pretrained one on the hub or in a folder."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import GitConfig, GitForCausalLM

from mams_patches.attached.folder import CONFIG_FILE, WEIGHTS_FILE
from mams_patches.data.manifest import Clip
from mams_patches.errors import UserError
from mams_patches.git.settings import GitSettings
from mams_patches.models.hub import load_pretrained, model_file, read_model_json, require_transformers
from mams_patches.models.text import (
    VOCABULARY,
    ExactTokenizer,
    Spelling,
    read_tokenizer,
    warn_of_changed,
    warn_of_cut,
    write_exact_vocabulary,
    write_vocabulary,
)
from mams_patches.models.weights import MAMS_PREFIX, read_weights

log = logging.getLogger(__name__)
_MOST_FITTED_TOKENS = 128
TEMPORAL = "git.img_temporal_embedding."
_PUBLISHED, _CURRENT = "img_temperal_embedding", "img_temporal_embedding"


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


def read_pretrained(source: str, frames: int, **options: Any) -> dict[str, Tensor]:
    """The weights of a checkpoint file, a model folder or a hub model, with a temporal embedding for each frame.

    They were published under names that transformers does not all know.
    """
    if Path(source).is_file():
        stored = read_weights(Path(source)).items()
        state = {name.replace(_PUBLISHED, _CURRENT): each for name, each in stored if "position_ids" not in name}
    else:
        renaming = {_PUBLISHED: _CURRENT}
        model = load_pretrained(GitForCausalLM, source, dtype=torch.float32, key_mapping=renaming, **options)
        state = dict(model.state_dict())
    if (projection := state.get("git.visual_projection.visual_projection.0.weight")) is None:
        raise UserError(f"{source} does not hold GIT's weights; give a GIT model's folder or hub name")
    require_finite(state, source)
    names = sorted((name for name in state if name.startswith(TEMPORAL)), key=lambda name: (len(name), name))
    if len(known := [state.pop(name) for name in names]) != frames:
        log.info("%s has temporal embeddings for %d frames; spreading them over %d", source, len(known), frames)
    known = known or [torch.zeros(1, 1, projection.shape[1])]
    return state | {f"{TEMPORAL}{index}": known[index * len(known) // frames] for index in range(frames)}


@torch.no_grad()
def fill_temporal_embeddings(model: Any) -> None:
    """`from_pretrained` leaves those that it did not find as raw memory. Read them from where the model came from."""
    embeddings = list(model.git.img_temporal_embedding)
    # transformers marks each tensor that it loads, and torch counts the writes to one.
    unset = [n for n, each in enumerate(embeddings) if not _was_loaded(each) and each._version == 0]
    # A deep copy has lost the marks and the counts. It is known to be untrained if the rest is still as published.
    is_copy = not any(map(_was_loaded, model.parameters()))
    if not unset or (is_copy and not hasattr(model, "_weight_conversions")):  # Only `from_pretrained` sets that.
        return
    source, revision = model.name_or_path, getattr(model.config, "_commit_hash", None)
    try:
        state = read_pretrained(source, len(embeddings), revision=revision or "main")
    except UserError:
        if is_copy:
            return
        raise
    rest = ((state.get(name), each) for name, each in model.named_parameters() if not name.startswith(TEMPORAL))
    if is_copy and not all(read is not None and torch.equal(read.to(each), each) for read, each in rest):
        return
    log.info("taking the temporal embeddings from %s", source)
    for index in unset:
        embeddings[index].copy_(state[f"{TEMPORAL}{index}"])


def require_finite(state: dict[str, Tensor], source: object) -> None:
    for name in (name for name, each in state.items() if each.is_meta or not each.isfinite().all()):
        raise UserError(f"{name} of {source} is unset or not finite; load whole weights")


def _was_loaded(parameter: Tensor) -> bool:
    return bool(getattr(parameter, "_is_hf_initialized", False))
