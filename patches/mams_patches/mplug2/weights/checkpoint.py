"""Upstream's checkpoints and ours, through upstream's own loading code, with every tensor accounted for."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mams_patches.errors import UserError
from mams_patches.hooks import Hooks
from mams_patches.models.captioner import Captioner
from mams_patches.models.weights import account_for, read_weights, restore_mams, without_mams
from mams_patches.mplug2.weights.building import unused_tensors
from mams_patches.mplug2.weights.clip import is_archive

PRETRAINED_URL = "http://tjfd2.oss-cn-zhangjiakou.aliyuncs.com/mplug2/mPLUG2_Pretrain.pth"
_POSITIONS = "visual_encoder.visual.positional_embedding"
# Momentum copies, queues and heads, as ALBEF names them; mPLUG-2 derives from it, but its pretraining is unpublished.
_PRETRAINING = (
    *("*_m.*", "*_queue", "queue_ptr", "temp"),
    *("vision_proj.*", "text_proj.*", "itm_head.*", "text_encoder.cls.*"),
)


class ScriptCheckpoint:
    def __init__(self, path: Path) -> None:
        if not path.is_file():
            raise UserError(f"{path} is not a file; upstream's pretrained checkpoint is {PRETRAINED_URL}")
        if is_archive(path):
            raise UserError(f"{path} is a TorchScript archive, which can run code; run `mams convert-clip` on it first")
        stored: dict[str, Any] = read_weights(path)
        self.path, self.state = path, stored.get("model", stored.get("module", stored))
        if not isinstance(self.state, dict) or _POSITIONS not in self.state:
            raise UserError(f"{path} is not an mPLUG-2 checkpoint; upstream's pretrained one is {PRETRAINED_URL}")

    @property
    def vision_layers(self) -> int:
        return sum(name.startswith("visual_encoder.visual.") and "in_proj_weight" in name for name in self.state)

    def hand_to_script(self, hooks: Hooks, captioner: Captioner, ignored: str, *, from_baseline: bool) -> None:
        """While `hooks` last, the script reads this state, resizes and renames it as ever, and loads it strictly."""
        model, patterns = captioner.model, [pattern.strip() for pattern in ignored.split(",")]
        may_lack = ("*.position_ids", *patterns)
        may_add = (*unused_tensors(model), *_PRETRAINING, *patterns)

        def load_state_dict(original: Callable[..., Any], state: Mapping[str, Tensor], strict: bool) -> str:
            account_for(model, state, self.path, may_lack=may_lack, may_add=may_add, mams_apart=True)
            original(without_mams(state), strict=strict)
            restore_mams(captioner.mams, state, self.path, from_baseline=from_baseline)
            return "every tensor is accounted for"  # The script prints this.

        hooks.replace(torch, "load", lambda path, map_location: {"model": self.state})
        hooks.wrap(model, "load_state_dict", load_state_dict)
        hooks.callback(self.state.clear)  # The script would hold these gigabytes until it ends.
