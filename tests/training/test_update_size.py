"""One SGD step on a known gradient moves a weight by as much under every DeepSpeed stage and precision."""

import pytest
import torch

from mams_patches import ranks
from mams_patches.runs.settings import EngineSettings
from mams_patches.training import engines


@pytest.fixture
def fp16_on_a_cpu(monkeypatch):
    """DeepSpeed's fp16 optimisers run on a CPU once its accelerator, and our own check, allow them to."""
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    accelerator = type(pytest.importorskip("deepspeed.accelerator").get_accelerator())
    monkeypatch.setattr(accelerator, "is_fp16_supported", lambda self: True)
    monkeypatch.setattr(accelerator, "supported_dtypes", lambda self: [torch.float32, torch.bfloat16, torch.float16])
    monkeypatch.setattr(engines, "check_engine", lambda settings: None)
    ranks.start_process_group()


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("stage", [0, 1, 2])
@pytest.mark.parametrize(("clip", "expected"), [(0, -0.02), (0.005, -0.005)])
def test_two_micro_batches_give_one_update_of_the_right_size(fp16_on_a_cpu, stage, precision, clip, expected):
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    settings = EngineSettings(engine="deepspeed", zero_stage=stage, precision=precision)
    engine = engines.make_engine(settings, model, torch.optim.SGD(model.parameters(), lr=1.0), clip)
    for engine.closes_update in (False, True):
        engine.backward(engine.forward(torch.ones(1, 1)).float().sum() * 0.01)
    engine.step()
    assert model.weight.item() == pytest.approx(expected, rel=0.01)
