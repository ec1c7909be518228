"""What mPLUG-2's caption script needs in order to start on today's stack."""

import builtins
import functools
import importlib
import os
import warnings
from collections.abc import Sequence
from typing import IO, Any

import torch
import torch.utils.checkpoint
from PIL import Image, ImageFile
from torch import nn

from mams_patches import ranks
from mams_patches.errors import UserError
from mams_patches.hooks import Hooks, is_installed
from mams_patches.injection.script import Original
from mams_patches.injection.stand_ins.decord import provide_decord
from mams_patches.scoring.scores import coco_scores

PACKAGES = ("cv2", "einops", "ruamel", "torchvision")


class CocoEvaluator:
    """The class of the `language_evaluation` package, without SPICE."""

    def __init__(self, verbose: bool = True) -> None:
        """There is nothing to print."""

    def run_evaluation(self, predicts: Sequence[str], answers: Sequence[Sequence[str]]) -> dict[str, float]:
        return coco_scores(predicts, answers, "ptb")


def provide_packages(hooks: Hooks) -> None:
    """Call before anything of upstream's is imported."""
    if missing := [package for package in PACKAGES if not is_installed(package)]:
        raise UserError(f"mplug2 needs {', '.join(missing)}; in the mams folder, run: pip install '.[mplug2]'")
    # transformers looks for optional packages as it loads, and must not find the stand-ins.
    importlib.import_module("transformers.modeling_utils")
    hooks.enter_context(warnings.catch_warnings())  # The script silences all warnings.
    for module, name in ((ImageFile, "LOAD_TRUNCATED_IMAGES"), (Image, "MAX_IMAGE_PIXELS")):
        hooks.replace(module, name, getattr(module, name))  # Its data sets change these at import.
    hooks.provide("ruamel_yaml", Loader=None, load=load_yaml, dump=dump_yaml)
    provide_decord(hooks)
    if not is_installed("language_evaluation"):
        hooks.provide("language_evaluation", CocoEvaluator=CocoEvaluator)
    for unused in ("oss2", "ftfy", "timm", "timm.models", "timm.models.registry", "timm.models.vision_transformer"):
        hooks.provide_unused(unused)
    hooks.provide_unused("timm.models.layers", trunc_normal_=nn.init.trunc_normal_)


def run_anywhere(hooks: Hooks) -> None:
    """With or without a launcher and GPUs, and at any width."""
    ranks.run_on_any_device(hooks)
    hooks.replace(builtins, "print", builtins.print)  # Upstream replaces it to silence the other ranks.
    utils = importlib.import_module("utils")
    hooks.wrap(utils, "init_distributed_mode", functools.partial(_init_distributed_mode, hooks))
    if not torch.cuda.is_available():
        hooks.wrap(utils.SmoothedValue, "synchronize_between_processes", _with_cpu_tensors)
    hooks.wrap(importlib.import_module("models.model_video_caption_mplug"), "initialize_clip_video", _at_any_width)


def checkpoint_vision_with_torch(hooks: Hooks) -> None:
    """Upstream uses fairscale's wrapper, which is reentrant, and keeps all activations where that is not installed."""

    def checkpoint_wrapper(module: Any) -> Any:
        module.forward = functools.partial(torch.utils.checkpoint.checkpoint, module.forward, use_reentrant=False)
        return module

    hooks.replace(importlib.import_module("models.clip_video"), "checkpoint_wrapper", checkpoint_wrapper)


def checkpoint_text_without_reentry(hooks: Hooks) -> None:
    """The reentrant kind hides parameters from DDP and delivers a gradient in parts. This one rounds differently."""
    checkpoint = functools.partial(torch.utils.checkpoint.checkpoint, use_reentrant=False)
    hooks.replace(torch.utils.checkpoint, "checkpoint", checkpoint)


def dump_yaml(value: Any, stream: IO[str]) -> None:
    with stream:
        _yaml().dump(value, stream)


def load_yaml(stream: IO[Any], Loader: None = None) -> Any:
    with stream:
        return _yaml().load(stream)


def _yaml() -> Any:
    """ruamel has dropped the two functions that upstream calls, and PyYAML would read 2e-5 as text."""
    return importlib.import_module("ruamel.yaml").YAML(typ="safe", pure=True)


def _init_distributed_mode(hooks: Hooks, original: Original, args: Any) -> None:
    if "SLURM_PROCID" in os.environ and "RANK" not in os.environ:
        rank = int(os.environ["SLURM_PROCID"])
        place = {"RANK": rank, "WORLD_SIZE": args.world_size, "LOCAL_RANK": rank % max(torch.cuda.device_count(), 1)}
        for name, value in place.items():
            hooks.set(os.environ, name, str(value))
    original(args)
    ranks.start_process_group()  # The script meets barriers without a launcher too.
    if not torch.cuda.is_available():
        args.device = "cpu"


def _with_cpu_tensors(original: Original, meter: Any) -> None:
    with Hooks() as hooks:
        hooks.wrap(torch, "tensor", lambda tensor, values, dtype, device: tensor(values, dtype=dtype))
        original(meter)


def _at_any_width(original: Original, *args: Any, **kwargs: Any) -> Any:
    """Upstream's zero position embeddings have the width of the published CLIP."""
    clip, state = original(*args, **kwargs)
    positions, width = len(clip.visual.positional_embedding), len(clip.visual.class_embedding)
    clip.visual.positional_embedding = nn.Parameter(torch.zeros(positions, width))
    return clip, state
