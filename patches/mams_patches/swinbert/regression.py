"""Runs SwinBERT's training script, patched or not, and records it for `mams regress`."""

import base64
import importlib
import io
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from mams_patches import ranks
from mams_patches.hooks import Hooks
from mams_patches.models.weights import read_weights
from mams_patches.swinbert import compat, data
from mams_patches.swinbert.backbone import BACKBONE, SCRIPT
from mams_patches.swinbert.options import NO_WEIGHTS
from mams_patches.swinbert.settings import STAGES, SwinBertSettings
from mams_patches.upstream.recording import Recorded, Recording, Regression, Trial, become_script
from mams_patches.upstream.script import Original

# Upstream has no flag for these, so the patched script gets upstream's values.
_FIXED_DROPOUT = {"mams-drop-path": 0.2, "mams-attention-dropout": 0.1}
_IN_FP32 = {"mixed_precision_method": "apex", "amp_opt_level": 0}


def record(trial: Trial, recording: Recording) -> None:
    assert trial.checkout is not None
    work, settings = trial.run.work, BACKBONE.settings(trial.run)
    data.export_clips(work, trial.clips)
    rows = ((key, "{}", *map(_jpeg, BACKBONE.reader(settings).read(clip))) for key, clip in enumerate(trial.clips))
    data.write_tsv(work / json.loads((work / data.DATA_SET).read_bytes())["img"], rows)
    torch.save(read_weights(trial.weights), work / "model.bin")
    if not trial.is_ours:
        _resize_swin(trial.checkout, settings)
    options = {
        **dict(_FIXED_DROPOUT | _IN_FP32, device=ranks.device().type, restore_ratio=-1),
        **dict(do_train=True, train_yaml=work / data.DATA_SET, num_train_epochs=1),
        **dict(evaluate_during_training=True, val_yaml=work / data.DATA_SET),
        **dict(pretrained_checkpoint=f"{work}/", transfer_method=0, per_gpu_train_batch_size=settings.batch_size),
        "mams-swin-weights": NO_WEIGHTS,
        "mams-decoder": "upstream",
    }
    record_script(trial.checkout, BACKBONE._arguments(trial.run, trial.checkout, options), recording)


def record_script(checkout: Path, arguments: Sequence[str], recording: Recording) -> None:
    path, hooks = checkout / SCRIPT, Hooks()
    source, is_patched = become_script(path, checkout, arguments)
    script: dict[str, Any] = {"__name__": "script", "__file__": str(path)}
    os.chdir(checkout)
    with Hooks() if is_patched else compat.stand_ins(hooks):
        exec(compile(source, path, "exec"), script)
    models = recording.watch_script(hooks, script, "VideoTransformer", "AdamW")

    def test(original: Original, *args: Any) -> None:
        original(*args)
        rows = Path(args[-1]).read_text(encoding="utf-8").splitlines()
        recording.captions = [json.loads(row.split("\t")[1])[0]["caption"] for row in rows]
        if recording.brief:
            raise Recorded

    if not is_patched:
        os.environ["QD_DISABLE_EXCLUSIVE_READ_BY_LOCK"] = "1"
        compat.keep_on_device(hooks, ranks.device())
        # The engine adds up the gradient's norm in the model's order, and another order rounds differently.
        hooks.replace(script["amp"], "master_params", lambda optimizer: models[0].parameters())
        # It would read a Kinetics checkpoint, only for the whole model's to replace it.
        no_weights = compat.Overridden(torch, load=lambda *args, **kwargs: {"state_dict": {}})
        hooks.replace(importlib.import_module("src.modeling.load_swin"), "torch", no_weights)
    hooks.wrap(script, "test", test)
    script["shared_configs"].shared_video_captioning_config(cbs=True, scst=True)
    script["main"](script["get_custom_args"](script["shared_configs"]))


def _resize_swin(checkout: Path, settings: SwinBertSettings) -> None:
    """Unpatched, upstream takes the size of Video Swin from one of these files."""
    sizes = {
        "patch_size": (2, 4, 4),
        "patch_norm": True,
        "embed_dim": settings.swin_width,
        "depths": list(settings.swin_depths),
        "num_heads": [settings.swin_heads * 2**stage for stage in range(STAGES)],
        "window_size": settings.swin_window,
    }
    for file in checkout.glob("src/modeling/video_swin/swin_*_kinetics*.py"):
        file.write_text(f"model = {{'backbone': {sizes}}}\n", encoding="utf-8")


def _jpeg(pixels: np.ndarray) -> str:
    Image.fromarray(pixels).save(encoded := io.BytesIO(), "JPEG")
    return base64.b64encode(encoded.getvalue()).decode()


REGRESSION = Regression(record)
