"""fairscale's sharded DDP."""

import math
from typing import Any

from fairscale.nn.data_parallel import ShardedDataParallel
from fairscale.optim import OSS
from torch import nn

from mams_patches.training.engines.native import Engine


class FairscaleEngine(Engine):
    """OSS builds its own optimiser of upstream's class. Upstream's instance stays, for the schedule to act on."""

    name = "fairscale sharded DDP"

    def wrap(self) -> nn.Module:
        groups = [dict(group) for group in self.optimizer.param_groups if group["params"]]
        self.sharded = OSS(groups, optim=type(self.optimizer), lr=self.optimizer.defaults["lr"])
        # Its buckets wait for ever for a parameter that the loss does not use.
        model: nn.Module = ShardedDataParallel(self.model, self.sharded, reduce_buffer_size=0)
        return model

    def stepping_optimizer(self) -> Any:
        return self.sharded.optim

    def update(self) -> tuple[float, bool]:
        scheduled = (group for group in self.optimizer.param_groups if group["params"])
        for ours, theirs in zip(self.sharded.param_groups, scheduled, strict=True):
            ours["lr"] = theirs["lr"]
        norm = self.sharded.clip_grad_norm(self.clip or math.inf)
        self.sharded.step()
        self.model.zero_grad()
        return norm.item(), False

    def state_dict(self) -> dict[str, Any]:
        return {"optimizer": self.optimizer.state_dict(), "shard": self.sharded.optim.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state["optimizer"])
        self.sharded.optim.load_state_dict(state["shard"])
