"""Watching a script load a SwinBERT checkpoint, which it does leniently, so that every tensor is accounted for."""

import logging
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from mams_core import Mams
from mams_patches.hooks import Hooks
from mams_patches.models.weights import account_for, read_weights, restore_mams
from mams_patches.swinbert.compat import Overridden

log = logging.getLogger(__name__)
MASK = "learn_vid_att.weight"


class CheckpointWatch(Hooks):
    """In place from when `model` is built until `finish`."""

    def __init__(self, script: dict[str, Any], model: Any, args: Any) -> None:
        super().__init__()
        self.model, self.args = model, args
        self.source: Path | None = None
        self.state: dict[str, Tensor] = {}
        self.loaded = self.loaded_whole = False
        self.replace(script, "torch", Overridden(torch, load=self._read))
        self.wrap(model, "load_state_dict", self._load_state_dict)
        if args.get("mams_mend_transfer"):
            self.replace(model, "bilinear_init_attn_mask", self._interpolate_mask)

    def finish(self, attach: Callable[[], Mams | None]) -> None:
        """`attach` adds MAMS, whose small modules start as copies of the large one that is now loaded."""
        self.close()
        state, self.state = self.state, {}
        mams = attach()
        if self.loaded_whole:
            restore_mams(mams, state, self.source, from_baseline=self.args.do_train or self.args.mams_from_baseline)
        elif self.source is not None and not self.loaded:
            log.warning("warning: only the mask of %s is used; --transfer_method 0 loads the rest", self.source)

    def _read(self, path: str, map_location: object) -> dict[str, Tensor]:
        self.source = Path(path)
        # A run links its safetensors under upstream's file name.
        self.state = read_weights(self.source.resolve())
        if self.args.do_train and self.model.learn_mask_enabled and MASK not in self.state:
            log.info("%s has no learnable mask, so that starts at random", self.source)
            self.state[MASK] = self.model.get_parameter(MASK).detach().clone()
        return self.state

    def _load_state_dict(self, original: Callable[..., Any], state: dict[str, Tensor], strict: bool) -> Any:
        self.loaded, self.loaded_whole = True, state is self.state
        may_add = [MASK] if self.args.do_train else []
        if self.loaded_whole:
            account_for(self.model, state, self.source, may_add=may_add, mams_apart=True)
        elif self.args.get("mams_mend_transfer"):
            state = {name: tensor for name, tensor in self.state.items() if name != MASK}
            account_for(self.model, state, self.source, may_lack=[MASK], may_add=may_add, mams_apart=True)
        else:
            log.warning(
                "warning: across frame counts upstream loads %d of the %d tensors of %s; pass --mams-mend-transfer",
                *(len(state), len(self.state), self.source),
            )
        return original(state, strict=strict)

    @torch.no_grad()
    def _interpolate_mask(self, trained: Tensor) -> None:
        square = trained.float().view(1, 1, math.isqrt(len(trained)), -1)
        resized = nn.functional.interpolate(square, size=self.model.max_img_seq_length, mode="bilinear")
        self.model.get_parameter(MASK).copy_(resized.view(-1, 1))
