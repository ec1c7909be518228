"""Repairing MAMS after PEFT has put its adapter into a model that had MAMS already.

PEFT freezes the routers, and adapts a small module only where the layers' names happen to match its targets.
"""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from mams_core import Mams
from mams_patches.errors import UserError

_WRAPPERS = re.compile(r"\.(base_layer|original_module|modules_to_save\.[^.]+)")


def follow_large_module(mams: Mams, adapters: Mapping[str, Any]) -> None:
    """Give each small module the large one's layout, keeping its weights, and let the routers train in full."""
    for index, old in enumerate(mams.small):
        new = mams.adapter.copy_generator(mams.config.small_layers)
        _take_weights(new, old, adapters)
        mams.small[index] = new
    for name, part in list(mams.routers.named_modules()):
        if (inner := getattr(part, "base_layer", getattr(part, "original_module", None))) is not None:
            mams.routers.set_submodule(name, inner)
    mams.routers.requires_grad_(True)


def _take_weights(new: nn.Module, old: nn.Module, adapters: Mapping[str, Any]) -> None:
    """A frozen weight that equals the large module's stays shared with it."""
    weights = dict(old.named_parameters(remove_duplicate=False))
    weights = {_WRAPPERS.sub("", name): each for name, each in weights.items()} | weights
    # PiSSA and its kind move part of a layer's weights into the adapter, so one cannot be copied to another layer.
    moves_weights = any(getattr(each, "init_lora_weights", 0) not in (0, 1, "gaussian") for each in adapters.values())
    device = next(each.device for each in weights.values() if not each.is_meta)
    copies: dict[nn.Parameter, nn.Parameter] = {}
    for name, large in list(new.named_parameters(remove_duplicate=False)):
        if (own := weights.get(name, weights.get(_WRAPPERS.sub("", name)))) is None and moves_weights:
            raise UserError("with this init_lora_weights, call get_peft_model on a model without MAMS, and then attach")
        own = large if own is None else own
        if adapters.keys() & name.split(".") or not torch.equal(own, large):
            if large not in copies:
                # `low_cpu_mem_usage` leaves an adapter on the meta device until it is loaded.
                values = torch.zeros_like(own, device=device) if own.is_meta else own.detach().clone()
                copies[large] = nn.Parameter(values, large.requires_grad)
            owner, _, attribute = name.rpartition(".")
            new.get_submodule(owner)._parameters[attribute] = copies[large]  # `setattr` would send it back there.
