"""The scripts' arguments: the flags that MAMS adds, what evaluation keeps, and upstream's engine flags."""

import argparse
import json
import logging
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from mams_patches.errors import UserError
from mams_patches.swinbert.settings import STAGES, check_video_shape
from mams_patches.upstream import flags

log = logging.getLogger(__name__)
NO_WEIGHTS = "none"
# Evaluation takes these from the command line when they are typed. They say where and how to run, not what.
_PLACES = (
    *("data_dir", "train_yaml", "output_dir", "model_name_or_path", "config_name", "tokenizer_name"),
    *("num_workers", "per_gpu_eval_batch_size"),
)
_ALWAYS_CURRENT = ("device", "local_rank")
_MODES = ("do_train", "do_eval", "do_test")


def add_flags(parser: argparse.ArgumentParser) -> None:
    flags.mend_local_rank(parser)
    flags.add_flags(parser)
    # No default method, so that evaluation can tell a typed one from the one that the weights were trained with.
    parser.set_defaults(mams_method=None)
    group = parser.add_argument_group("MAMS for SwinBERT", "See docs/swinbert.md in the mams repository.")

    def add(name: str, text: str, **options: Any) -> None:
        group.add_argument(f"--mams-{name}", default=argparse.SUPPRESS, help=text, **options)

    add("swin-weights", f"Video Swin's weights, or {NO_WEIGHTS}", metavar="PATH")
    add("swin-width", "the width of Video Swin's first stage", type=int, metavar="N")
    add("swin-heads", "the heads of its first stage", type=int, metavar="N")
    add("swin-depths", "the blocks of each stage", type=int, nargs=STAGES, metavar="N")
    add("swin-window", "its window in time, height and width", type=int, nargs=3, metavar="N")
    add("drop-path", "its rate of stochastic depth", type=float, metavar="RATE")
    add("attention-dropout", "BERT's dropout on attention, which --drop_out leaves alone", type=float, metavar="RATE")
    add("gradient-scale", "1 averages accumulated gradients, which upstream adds up", type=float, metavar="FACTOR")
    add("mend-transfer", "load all weights across frame counts, and interpolate the mask", action="store_true")


def evaluation_arguments(restore: Callable[[Any], Any], given: Any) -> Any:
    """Upstream's `restore` gives the training's arguments. Put back those that belong to this machine and command."""
    if not (given.do_test or given.do_eval):
        raise UserError("there is nothing to do; pass --do_train, --do_eval or --do_test")
    given.eval_model_dir = as_folder(given.eval_model_dir or ".")
    record = Path(given.eval_model_dir, "..", "log", "args.json")
    try:
        trained_bert = json.loads(record.read_bytes())["model_name_or_path"]
    except (OSError, ValueError, KeyError, TypeError):
        raise UserError(
            f"cannot read {record}; --eval_model_dir is a checkpoint folder beside its training's log folder"
        ) from None
    args = restore(given)
    args.update({name: value for name, value in given.items() if name not in args})  # newer than the checkpoint
    if Path(trained_bert, "config.json").is_file():
        args.model_name_or_path = trained_bert
    args.output_dir = given.eval_model_dir
    args.mams_engine, args.mams_precision = "torch", engine_defaults(args)["precision"]
    args.mixed_precision_method = "apex"  # The one path that needs neither a launcher nor half-precision inputs.

    typed = {word[2:].partition("=")[0] for word in sys.argv[1:] if word.startswith("--")}
    for name, value in given.items():
        is_ours = name.startswith("mams_") and value is not None
        if is_ours or name in _ALWAYS_CURRENT or (name in _PLACES and name in typed):
            args[name] = value
        elif name in typed and name not in _MODES and args[name] != value:
            log.warning("warning: --%s is ignored; evaluation uses %r, from %s", name, args[name], record)
    return args


def check_arguments(args: Any, checkout: Path) -> None:
    """Refuse what upstream would crash on, and complete the paths that it expects."""
    args.mams_method = args.get("mams_method") or "baseline"
    check_video_shape(args.max_num_frames, args.img_res, ("--max_num_frames", "--img_res"))
    args.model_name_or_path = str(in_checkout(args.model_name_or_path or "", checkout))
    for flag, file in (("config_name", "config.json"), ("tokenizer_name", "vocab.txt")):
        place = Path(args[flag] or args.model_name_or_path)
        if not place.is_file() and not (place / file).is_file():
            raise UserError(f"{place} has no {file}; give BERT's folder as --model_name_or_path, or give --{flag}")
    if args.attn_mask_type not in ("seq2seq", "learn_vid_att") and not args.learn_mask_enabled:
        raise UserError(f"upstream cannot caption with --attn_mask_type {args.attn_mask_type}; use seq2seq")
    if not args.do_train:
        return
    if args.pretrained_checkpoint:
        args.pretrained_checkpoint = as_folder(args.pretrained_checkpoint)
        if not Path(args.pretrained_checkpoint, "model.bin").is_file():
            raise UserError(f"--pretrained_checkpoint {args.pretrained_checkpoint} is not a folder with a model.bin")
    if args.mixed_precision_method == "fairscale" and not args.distributed:
        raise UserError("--mixed_precision_method fairscale needs a launcher; start the script with torchrun")
    if args.mams_method != "baseline" and args.drop_worst_ratio:
        raise UserError("--drop_worst_ratio ranks the tokens of a whole batch, which MAMS splits; leave it out")
    if not args.get("mams_gradient_scale", 1) > 0:
        raise UserError(f"--mams-gradient-scale must be above 0, not {args.mams_gradient_scale}")


def engine_defaults(args: Any) -> dict[str, Any]:
    """What upstream's own flags amount to, for `EngineSettings`. Its ZeRO stage is always reset before it is used."""
    engine = args.mixed_precision_method
    half = {
        "apex": args.amp_opt_level > 0,
        "deepspeed": args.deepspeed_fp16 or args.amp_opt_level > 0,
        "fairscale": args.fairscale_fp16,
    }[engine]
    return {"engine": engine, "zero_stage": 0, "precision": "fp16" if half and torch.cuda.is_available() else "fp32"}


def in_checkout(path: str, checkout: Path) -> Path:
    """Upstream's own paths are relative to its root, which need not be the working folder."""
    return checkout / path if not Path(path).exists() and (checkout / path).exists() else Path(path)


def as_folder(path: str) -> str:
    """Upstream appends file names without a separator."""
    return path.removesuffix("/") + "/"
