"""What mPLUG-2's caption script needs in order to start on today's stack."""

import builtins
import functools
import importlib
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import IO, Any, NoReturn

import torch
import torch.utils.checkpoint
from PIL import Image, ImageFile
from torch import Tensor, nn

from mams_patches import ranks
from mams_patches.errors import UserError
from mams_patches.hooks import Hooks, is_installed, require_extra
from mams_patches.models.fast_layers import MASKED
from mams_patches.mplug2.building import load_bert
from mams_patches.scoring.scores import coco_scores
from mams_patches.upstream.script import Original, run_on_any_device
from mams_patches.upstream.stand_ins import bert_file, provide_decord

PACKAGES = ("cv2", "einops", "ruamel", "torchvision")


class CocoEvaluator:
    """The class of the `language_evaluation` package, without SPICE."""

    def __init__(self, verbose: bool = True) -> None:
        """There is nothing to print."""

    def run_evaluation(self, predicts: Sequence[str], answers: Sequence[Sequence[str]]) -> dict[str, float]:
        return coco_scores(predicts, answers, "ptb")


def provide_packages(hooks: Hooks) -> None:
    """Call before anything of upstream's is imported."""
    require_extra("mplug2", PACKAGES)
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
    run_on_any_device(hooks)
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


def restore_old_interface(hooks: Hooks) -> None:
    """What upstream's BERT and tokenizer expect of transformers 4.14.1, on transformers 5.

    It imports upstream's two modules, so call it before anything else does.
    """
    logging = importlib.import_module("transformers.utils.logging")
    hooks.callback(logging.set_verbosity, logging.get_verbosity())
    modeling_utils, pytorch_utils, tokenization = (
        importlib.import_module(f"transformers.{name}")
        for name in ("modeling_utils", "pytorch_utils", "tokenization_python")
    )
    with Hooks() as importing:
        for name in ("apply_chunking_to_forward", "prune_linear_layer"):
            importing.set(modeling_utils, name, getattr(pytorch_utils, name))
        importing.set(modeling_utils, "find_pruneable_heads_and_indices", _refuse_pruning)
        importing.set(sys.modules, "transformers.tokenization_utils", tokenization)
        base = importlib.import_module("models.modeling_mplug2").BertPreTrainedModel
        tokenizers = importlib.import_module("models.tokenization_bert")

    hooks.set(base, "init_weights", _init_weights)
    hooks.set(base, "get_head_mask", _get_head_mask)
    hooks.set(base, "invert_attention_mask", _invert_attention_mask)
    # The stock loader leaves garbage in `latents` and `position_ids`, unties the head, and says nothing.
    hooks.replace(base, "from_pretrained", classmethod(_model_from_pretrained))

    def construct_tokenizer(original: Callable[..., None], tokenizer: Any, vocab_file: str, **options: Any) -> None:
        tokenizer.vocab = tokenizers.load_vocab(vocab_file)  # The base constructor now reads it.
        original(tokenizer, vocab_file, clean_up_tokenization_spaces=True, **options)

    hooks.wrap(tokenizers.BertTokenizer, "__init__", construct_tokenizer)
    hooks.replace(tokenizers.BertTokenizer, "from_pretrained", classmethod(_tokenizer_from_pretrained))


def _model_from_pretrained(kind: Any, source: str, *, config: Any, **options: Any) -> Any:
    model = kind(config, **options)
    load_bert(model, source)
    return model.eval()


def _tokenizer_from_pretrained(kind: Any, source: str) -> Any:
    tokenizer = kind(str(bert_file(source, "vocab.txt")))
    if (tokenizer.cls_token_id, tokenizer.sep_token_id) != (101, 102):
        raise UserError(f"mPLUG-2 needs [CLS] and [SEP] at ids 101 and 102; use an uncased BERT's, not {source}")
    return tokenizer


def _init_weights(model: Any) -> None:
    model.apply(model._init_weights)
    if hasattr(model, "cls"):
        model.get_output_embeddings().weight = model.bert.get_input_embeddings().weight


def _get_head_mask(model: Any, head_mask: Tensor | None, layers: int) -> list[None]:
    return [None] * layers if head_mask is None else _refuse_pruning()


def _invert_attention_mask(model: Any, visible: Tensor) -> Tensor:
    rows = visible[:, None] if visible.dim() == 2 else visible
    added: Tensor = (1 - rows[:, None].to(model.dtype)) * MASKED
    return added


def _refuse_pruning(*args: Any) -> NoReturn:
    raise UserError("transformers 5 can neither prune nor mask attention heads; run mPLUG-2 with all of them")
