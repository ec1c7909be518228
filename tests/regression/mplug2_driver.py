"""Runs mPLUG-2's caption script, patched or not, and records it. See comparing.py.

The unpatched script builds its whole model, reads CLIP's archive and checkpoints activations in its own way.
Where MAMS_OLD_TRANSFORMERS names a folder with transformers 4.14.1, it runs on that, without our shims.
"""

import os
import sys
import types
from pathlib import Path

import torch

if old := os.environ.get("MAMS_OLD_TRANSFORMERS"):
    sys.path.insert(0, old)
    # It wants an older `tokenizers`, which upstream's Python tokenizer never uses.
    sys.modules["transformers.dependency_versions_check"] = check = types.ModuleType("dependency_versions_check")
    check.dep_version_check = None

import transformers

from mams_patches.hooks import Hooks
from mams_patches.mplug2 import compat, transformers5

checkout, result, *arguments = sys.argv[1:]
path = Path(checkout) / "video_caption_mplug2.py"
sys.argv, sys.path = [str(path), *arguments], [checkout, *sys.path]
hooks, script = Hooks(), {"__name__": "__main__", "__file__": str(path)}
source = path.read_text()
is_patched = "mams" in source
if not is_patched:
    compat.provide_packages(hooks)
    if not old:
        transformers5.restore_old_interface(hooks)
    compat.run_anywhere(hooks)
main_block = source.index("if __name__ ==")
exec(source[:main_block], script)
recorded = {"losses": [], "gradients": {}, "rates": [], "transformers": transformers.__version__}


def create_two_optimizer(original, options, model):
    def before_step(optimizer, args, kwargs):
        recorded["rates"].append(optimizer.param_groups[0]["lr"])
        if not recorded["gradients"]:
            recorded["gradients"] = {n: p.grad.clone() for n, p in model.named_parameters() if p.grad is not None}

    def after_forward(model, inputs, output):
        if model.training:
            recorded["losses"].append(output.item())

    recorded["initial"] = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    model.register_forward_hook(after_forward)
    optimizer = original(options, model)
    optimizer.register_step_pre_hook(before_step)
    return optimizer


def train(original, *args, **options):
    torch.manual_seed(args[4])  # by epoch; building fewer layers draws fewer numbers
    return original(*args, **options)


def save_result(original, rows, *args):
    recorded["captions"] = [row["pred_caption"] for row in rows]
    return original(rows, *args)


for wrapper in (create_two_optimizer, train, save_result):
    hooks.wrap(script, wrapper.__name__, wrapper)
if not is_patched:  # It would start 16 workers, each with random numbers of its own.
    hooks.wrap(script, "create_loader", lambda create, *args, **kw: create(*args, **{**kw, "num_workers": [0, 0]}))
exec(source[main_block:], script)
torch.save(recorded, result)
