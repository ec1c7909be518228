"""CLIP's weights. Upstream reads them from a TorchScript archive, which can run code; we convert that once."""

import importlib
import warnings
import zipfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from mams_patches.errors import UserError
from mams_patches.files import require_replaceable
from mams_patches.hooks import Hooks
from mams_patches.models.weights import account_for, read_weights, save_weights

ARCHIVE_URL = "https://alice-open.oss-cn-zhangjiakou.aliyuncs.com/mPLUG/ViT-L-14.tar"
POSITIONS = "visual.positional_embedding"


def convert_archive(archive: Path, target: Path) -> int:
    """Returns the number of tensors."""
    if not archive.is_file():
        raise UserError(f"{archive} is not a file; upstream publishes it at {ARCHIVE_URL}")
    if target.suffix != ".safetensors":
        raise UserError(f"{target} must end in .safetensors")
    require_replaceable(target, _is_converted, "a conversion")
    try:
        with warnings.catch_warnings(action="ignore"):  # TorchScript is deprecated.
            state = torch.jit.load(archive, map_location="cpu").state_dict()
    except (RuntimeError, ValueError) as error:
        raise UserError(f"{archive} is not a whole TorchScript archive; download {ARCHIVE_URL} again") from error
    if POSITIONS not in state:
        raise UserError(f"{archive} holds no CLIP vision transformer; upstream's is {ARCHIVE_URL}")
    save_weights(state, target)
    return len(state)


def _is_converted(path: Path) -> bool:
    with suppress(SafetensorError), safe_open(path, "pt") as stored:
        return "aliases" in (stored.metadata() or {}) and POSITIONS in set(stored.keys())
    return False


def is_archive(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as stored:
            return any(name.endswith("/constants.pkl") for name in stored.namelist())
    except zipfile.BadZipFile:
        return False


def is_converted(path: Path) -> bool:
    try:
        with safe_open(path, "pt") as stored:
            return POSITIONS in stored.keys()  # noqa: SIM118
    except (SafetensorError, OSError):
        return False


def pretrained_clip(path: Path, **options: Any) -> tuple[Any, Tensor]:
    """Upstream's video CLIP from a converted file, and the position embeddings that it discards."""
    clip_video = importlib.import_module("models.clip_video")
    state = read_weights(path)
    positions = state[POSITIONS].float()

    def load_state_dict(original: Callable[..., Any], model: Any, given: Mapping[str, Tensor], strict: bool) -> Any:
        account_for(model, given, path, may_lack=("*.lmhra[12].*",))  # The temporal layers are mPLUG-2's own.
        return original(model, given, strict=strict)

    with Hooks() as hooks:
        hooks.wrap(clip_video.XCLIP, "load_state_dict", load_state_dict)
        model = clip_video.build_model(state, **options)
    return model, clip_video.resize_pos_embed(positions[None], model.visual.positional_embedding[None])[0]


def random_clip(layers: int, *, img_size: int, config: Mapping[str, Any], **options: Any) -> Any:
    """With the least of a text tower, which captioning never runs."""
    patch = int(config["clip_name"].rpartition("-")[2])
    text_tower = {"context_length": 1, "vocab_size": 1, "transformer_width": 1, "transformer_heads": 1}
    return importlib.import_module("models.clip_video").XCLIP(
        1, img_size, layers, config["vision_width"], patch, **text_tower, transformer_layers=1, config=config, **options
    )
