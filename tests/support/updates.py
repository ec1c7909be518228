"""One SGD step on a known gradient, under any engine, on any number of ranks."""

import os
from contextlib import contextmanager

import torch

from mams_patches import ranks
from mams_patches.hooks import Hooks
from mams_patches.training import engines, trainer
from mams_patches.training.settings import EngineSettings

ENGINES = {
    "torch": {},
    "apex": {"engine": "apex"},
    "fairscale": {"engine": "fairscale"},
    **{f"zero-{stage}": {"engine": "deepspeed", "zero_stage": stage} for stage in (0, 1, 2)},
}
CASES = [(name, bits) for name in ENGINES for bits in ("fp32", "bf16", "fp16") if (name, bits) != ("fairscale", "fp16")]
RATE, GRADIENT = 0.5, (0.03, 0.04)


@contextmanager
def fp16_anywhere():
    """fp16 runs on a CPU once DeepSpeed's accelerator, and our own check, allow it to."""
    with Hooks() as hooks:
        if not torch.cuda.is_available():
            hooks.set(os.environ, "DS_ACCELERATOR", "cpu")
            from deepspeed.accelerator import get_accelerator

            kind = type(get_accelerator())
            hooks.replace(kind, "is_fp16_supported", lambda self: True)
            hooks.replace(kind, "supported_dtypes", lambda self: [torch.float32, torch.bfloat16, torch.float16])
            for module in (engines, trainer):
                hooks.replace(module, "check_engine", lambda settings: None)
        ranks.start_process_group()
        yield


def engine_for(name, precision, clip=0):
    model = torch.nn.Linear(2, 1, bias=False, device=ranks.device())
    torch.nn.init.zeros_(model.weight)
    settings = EngineSettings(**ENGINES[name], precision=precision)
    return engines.make_engine(settings, model, torch.optim.SGD(model.parameters(), lr=RATE), clip)


def take_step(engine, micro_batches=1, factor=1):
    """Each rank's gradient differs. Their mean is `factor` times `GRADIENT` for each micro-batch."""
    weight = (2 * ranks.rank() + 1) / ranks.world_size()
    video = 8 * torch.tensor([GRADIENT], device=ranks.device())  # The output's own gradient must fit fp16 too.
    for index in range(micro_batches):
        engine.closes_update = index == micro_batches - 1
        engine.backward(engine.forward(video).float().sum() * weight * factor / 8)
    engine.step()
    return engine.model.weight.flatten().tolist(), engine.last_step


def every_update(clip, micro_batches):
    with fp16_anywhere():
        return {case: take_step(engine_for(*case, clip), micro_batches) for case in CASES}
