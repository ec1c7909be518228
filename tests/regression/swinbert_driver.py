"""Runs the `main` of SwinBERT's training script, patched or not, and records it. See comparing.py."""

import importlib
import json
import os
import sys
from pathlib import Path

import torch

from mams_patches.hooks import Hooks
from mams_patches.swinbert import compat

checkout, result, *arguments = sys.argv[1:]
path = Path(checkout) / "src/tasks/run_caption_VidSwinBert.py"
os.chdir(checkout)
sys.argv, sys.path = [str(path), *arguments], [checkout, *sys.path]
hooks, script = Hooks(), {"__name__": "script", "__file__": str(path)}
is_patched = "mams" in path.read_text()
with Hooks() if is_patched else compat.stand_ins(hooks):
    exec(compile(path.read_bytes(), path, "exec"), script)

recorded, models = {"losses": [], "gradients": {}}, []


def build(original, *args):
    models.append(model := original(*args))
    model.register_forward_hook(note_loss)
    return model


def note_loss(model, inputs, outputs):
    if model.training:
        recorded["losses"].append(outputs[0].item())


def step(original, optimizer):
    if not recorded["gradients"]:
        recorded["gradients"] = {n: p.grad.clone() for n, p in models[0].named_parameters() if p.grad is not None}
    return original(optimizer)


def evaluate(original, *args):
    scores = original(*args)
    rows = Path(scores.replace(".eval.json", ".tsv")).read_text().splitlines()
    recorded["captions"] = [json.loads(row.split("\t")[1])[0]["caption"] for row in rows]
    return scores


if not is_patched:
    os.environ["QD_DISABLE_EXCLUSIVE_READ_BY_LOCK"] = "1"
    compat.keep_on_device(hooks, torch.device("cpu"))
    # The engine adds up the gradient's norm in the model's order, and another order rounds differently.
    hooks.replace(script["amp"], "master_params", lambda optimizer: models[0].parameters())
    # There is no Kinetics checkpoint of this size.
    no_weights = compat.Overridden(torch, load=lambda *args, **kwargs: {"state_dict": {}})
    hooks.replace(importlib.import_module("src.modeling.load_swin"), "torch", no_weights)
hooks.wrap(script, "VideoTransformer", build)
hooks.wrap(script, "evaluate", evaluate)
hooks.wrap(script["AdamW"], "step", step)
script["shared_configs"].shared_video_captioning_config(cbs=True, scst=True)
script["main"](script["get_custom_args"](script["shared_configs"]))
torch.save(recorded, result)
