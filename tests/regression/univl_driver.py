"""Runs the `main` of UniVL's caption script, patched or not, and records it. See comparing.py."""

import sys
from pathlib import Path

import torch

from mams_patches.hooks import Hooks
from mams_patches.univl import compat

checkout, result, *arguments = sys.argv[1:]
path = Path(checkout) / "main_task_caption.py"
sys.argv, sys.path = [str(path), *arguments], [checkout, *sys.path]
hooks, script = Hooks(), {"__name__": "script", "__file__": str(path)}
is_patched = "mams" in path.read_text()
if not is_patched:
    compat.prepare_imports(hooks)
exec(compile(path.read_bytes(), path, "exec"), script)
if not is_patched:
    compat.count_ranks_as_gpus(hooks, script)

recorded, models = {"losses": [], "gradients": {}}, []


def init_model(original, *args):
    model = original(*args)
    models.append(model)
    model.register_forward_hook(lambda model, inputs, loss: recorded["losses"].append(loss.item()))
    return model


def step(original, optimizer):
    if not recorded["gradients"]:
        recorded["gradients"] = {n: p.grad.clone() for n, p in models[0].named_parameters() if p.grad is not None}
    return original(optimizer)


hooks.wrap(script, "init_model", init_model)
hooks.wrap(script["BertAdam"], "step", step)
script["main"]()
recorded["captions"] = (Path(models[0].task_config.output_dir) / "hyp.txt").read_text().splitlines()
torch.save(recorded, result)
