"""The estimate of GPU memory, and the counts behind it."""

import contextlib
import json

import pytest
import torch

from mams_tools.bench.meters import TensorMemory
from mams_tools.reproduce.catalog import catalog
from mams_tools.reproduce.memory import COUNTS, bytes_per_parameter, estimate
from mams_tools.reproduce.memory.counting import WithoutArithmetic, count, paper_models
from mams_tools.reproduce.options import Options
from mams_tools.reproduce.study import Study
from mams_tools.train.planning import Request, make_plan
from support.backbones import checkout_or_skip, micro

COUNTED = json.loads(COUNTS.read_text())["counts"]


def plan(method="mams", **settings):
    return make_plan(Request(None, None, "swinbert", method, "paper", settings={"nproc": 8} | settings))


def test_every_run_of_the_paper_has_an_estimate(tmp_path):
    jobs = Study(Options(tmp_path, list(catalog().tables), "paper", controls=True)).jobs
    assert [job.name for job in jobs if estimate(job.plan) is None] == []


def test_the_estimate_follows_the_batch_the_precision_and_the_method():
    counted = COUNTED["swinbert, 32 frames, mams"]
    whole, half = estimate(plan()), estimate(plan(engine="deepspeed", zero_stage=0, precision="fp16", micro_batch=2))
    expected = (16 * counted["parameters"] + 6 * counted["bytes_per_video"]) / 1e9
    assert whole.low_gigabytes == whole.high_gigabytes == round(expected, 1)
    assert half.low_gigabytes == round((20 * counted["parameters"] + counted["bytes_per_video"]) / 1e9, 1)
    assert estimate(plan("mams-adaptive")).high_gigabytes > whole.high_gigabytes
    assert estimate(plan(share_weights=True)).parameters == estimate(plan("baseline")).parameters
    assert estimate(plan(frames=12)) is None
    sharded = [plan(engine="deepspeed", zero_stage=stage, precision="fp16").settings for stage in (1, 2)]
    assert list(map(bytes_per_parameter, sharded)) == [2 + 2 + 16 / 8, 2 + 18 / 8]


def test_the_bytes_of_a_parameter_are_those_of_a_real_update():
    with TensorMemory() as memory:
        weight = torch.nn.Parameter(torch.ones(10_000))
        optimizer = torch.optim.AdamW([weight])
        weight.square().sum().backward()
        optimizer.step()
    assert sum(memory.alive.values()) // weight.numel() == bytes_per_parameter(plan().settings)


def test_leaving_out_the_arithmetic_changes_no_count():
    arguments = ("univl", "baseline", "tiny", micro("univl").settings)
    real = count(*arguments, contextlib.nullcontext())
    assert real["bytes_per_video"] > 0
    assert count(*arguments, WithoutArithmetic(large=256)) == pytest.approx(real, rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("name", COUNTED)
def test_the_stored_counts_are_those_of_todays_models(name):
    arguments = dict(paper_models())[name]
    checkout_or_skip(arguments[0])
    assert count(*arguments, WithoutArithmetic()) == pytest.approx(COUNTED[name], rel=0.05)
