"""DeepSpeed, with ZeRO stage 0, 1 or 2, around upstream's own optimiser."""

import math
import os
from typing import Any

import deepspeed
import torch
from deepspeed.runtime.fp16.loss_scaler import DynamicLossScaler, LossScaler
from deepspeed.runtime.fp16.unfused_optimizer import FP16_UnfusedOptimizer
from deepspeed.runtime.zero.config import ZeroStageEnum
from deepspeed.utils.tensor_fragment import fragment_address
from torch import Tensor, nn

from mams_patches import ranks
from mams_patches.training.engines.native import Engine, autocast, clip_gradients

_BUCKET_ELEMENTS = 50_000_000


class _Autocast(nn.Module):
    """DeepSpeed halves the weights and turns autocast off, but the upstreams go on making fp32 inputs and masks."""

    def __init__(self, model: nn.Module, precision: str) -> None:
        super().__init__()
        self.model, self.precision = model, precision

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with autocast(self.precision):
            return self.model(*args, **kwargs)


class DeepSpeedEngine(Engine):
    def wrap(self) -> nn.Module:
        stage, precision = self.settings.zero_stage, self.settings.precision
        self.name = f"DeepSpeed ZeRO-{stage}"
        os.environ.setdefault("LOCAL_RANK", "0")
        # Its shared-memory collectives take minutes to compile, and gloo does the same job.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        # ZeRO cannot flatten a group without parameters.
        groups = self.optimizer.param_groups
        groups[:] = [group for group in groups if any(parameter.requires_grad for parameter in group["params"])]
        bucket = min(_BUCKET_ELEMENTS, 2 * sum(parameter.numel() for parameter in self.model.parameters()))  # even
        # Here DeepSpeed would clip without telling the norm.
        self._clips_itself = stage == 0 and precision == "fp32"
        config = {
            "train_micro_batch_size_per_gpu": 1,  # Required, but only DeepSpeed's own statistics read it.
            "managed_gradient_accumulation": False,
            "gradient_clipping": 0 if self._clips_itself else self.clip,  # Its default is 1.0.
            "zero_optimization": {"stage": stage, "reduce_bucket_size": bucket, "allgather_bucket_size": bucket},
            "zero_allow_untested_optimizer": True,
            "fp16": {"enabled": precision == "fp16"},
            "bf16": {"enabled": precision == "bf16"},
        }
        model = _Autocast(self.model, precision)
        engine: nn.Module = deepspeed.initialize(model=model, optimizer=self.optimizer, config=config)[0]
        if stage == 0:
            self.optimizer.state.clear()  # In half precision it takes a trial step, which would shift a schedule.
        if self._clips_itself:
            self.optimizer.register_step_pre_hook(self._clip)
        return engine

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.wrapped(*args, **kwargs)

    def differentiate(self, loss: Tensor) -> None:
        if self.settings.zero_stage == 0 and self.settings.precision == "fp16":
            # DeepSpeed 0.20 divides these gradients by the loss scale without having multiplied the loss by it.
            # Setting the loss's gradient, and not multiplying it, stays right under a version that does.
            loss = loss.to(torch.float32, copy=True)
            loss.register_hook(lambda gradient: torch.full_like(gradient, self.wrapped.optimizer.loss_scale))
        self.wrapped.backward(loss, scale_wrt_gas=False)

    def update(self) -> tuple[float, bool]:
        optimizer = self.wrapped.optimizer
        # This one reports the norm of the scaled gradient, and may change the scale as it steps.
        scale = optimizer.loss_scale if isinstance(optimizer, FP16_UnfusedOptimizer) else 1
        self.wrapped.step()
        if not self.wrapped.was_step_applied():
            return math.inf, True
        return float(self._norm if self._clips_itself else self.wrapped.get_global_grad_norm()) / scale, False

    def _clip(self, *call: Any) -> None:
        """Only inside DeepSpeed's step have the ranks exchanged their gradients."""
        self._norm = clip_gradients(self.model.parameters(), self.clip)

    def state_dict(self) -> dict[str, Any]:
        return {"optimizer": self.wrapped.optimizer.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.settings.zero_stage == 0:
            self.wrapped.optimizer.load_state_dict(state["optimizer"])
        else:
            # It takes a list of all ranks' shards, and reads only its own.
            shards = [state["optimizer"]] * ranks.world_size()
            self.wrapped.optimizer.load_state_dict(shards, load_from_fp32_weights=True)

    def stored_types(self) -> list[Any]:
        return [LossScaler, DynamicLossScaler, ZeroStageEnum, fragment_address]
