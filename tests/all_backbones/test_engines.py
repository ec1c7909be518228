"""Two gloo ranks, with real DeepSpeed and fairscale, against one process that averages the same two gradients."""

import functools

import pytest
import torch

from mams_patches import ranks
from mams_patches.backbone import load_backbone
from mams_patches.errors import TrainingError
from mams_patches.launch import run_on_ranks
from support.engine_cases import run_case, run_cases
from support.runs import evaluate, train, untrained, weights_of
from support.updates import ENGINES as EVERY_ENGINE
from support.updates import fp16_anywhere

TWO_RANKS, TWO_MICRO_BATCHES = {"nproc": 2, "micro_batch": 4}, {"nproc": 1, "micro_batch": 4}
ENGINES = {
    "ddp": TWO_RANKS,
    "zero-1": TWO_RANKS | {"engine": "deepspeed", "zero_stage": 1},
    "zero-2": TWO_RANKS | {"engine": "deepspeed", "zero_stage": 2},
    "fairscale": TWO_RANKS | {"engine": "fairscale"},
}
SCHEDULE = {"steps": 6}  # over the end of an epoch
CASES = {
    **{name: {"settings": settings} for name, settings in ENGINES.items()},
    **{f"{name}, glance": {"settings": ENGINES[name], "glances": True} for name in ("ddp", "zero-2")},
    "schedule": {"settings": TWO_RANKS | SCHEDULE, "use_sgd": False},
    "zero-2 unfixed": {"settings": ENGINES["zero-2"], "with_fix": False},  # last, because it can end the ranks
}
# An engine does not know the backbone. These show that each one's loop meets the plainest and the strictest.
ON_EVERY_BACKBONE = ("ddp", "zero-2", "zero-2, glance", "schedule")


def each_of(*names):
    return [pytest.param(n, marks=() if n in ON_EVERY_BACKBONE else pytest.mark.slow_except_on_git) for n in names]


@pytest.fixture(scope="module")
def prepared(micro, manifest, tmp_path_factory):
    out = tmp_path_factory.mktemp("engines") / "run"
    run, clips, _, checkout = untrained(micro, manifest, out, steps=3, batch_size=8, **micro.without_dropout)
    run.work.mkdir()
    load_backbone(micro.name).export(run, clips)
    ranks.start_process_group()
    return run, clips, checkout


@pytest.fixture(scope="module")
def alone(prepared):
    return run_case(*prepared, TWO_MICRO_BATCHES)


@pytest.fixture(scope="module")
def one_process(alone):
    return alone["update"]


def on_two_ranks(prepared, cases, folder):
    """Each case's result, or the error that ended the ranks."""
    failure = None
    try:
        run_on_ranks(2, run_cases, *prepared, cases, folder)
    except TrainingError as error:
        failure = error
    return {
        name: torch.load(folder / name, weights_only=False) if (folder / name).exists() else failure for name in cases
    }


@pytest.fixture(scope="module")
def two_ranks(prepared, tmp_path_factory):
    """`two_ranks(name)` is that case's result. The ranks start once for `ON_EVERY_BACKBONE`, and once for the rest."""

    @functools.cache
    def results(everywhere):
        cases = {name: case for name, case in CASES.items() if (name in ON_EVERY_BACKBONE) == everywhere}
        return on_two_ranks(prepared, cases, tmp_path_factory.mktemp("results"))

    return lambda name: results(name in ON_EVERY_BACKBONE)[name]


@pytest.fixture(scope="module")
def one_process_glancing(prepared):
    return run_case(*prepared, TWO_MICRO_BATCHES, glances=True)["update"]


def error_of(result, expected):
    if isinstance(result, Exception):
        raise result
    return ((result["update"] - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize("engine", each_of(*ENGINES))
def test_three_sgd_steps_match_one_process(two_ranks, alone, one_process, engine, record_property):
    record_property("error", error := error_of(two_ranks(engine), one_process))
    assert error <= 1e-4
    assert two_ranks(engine)["last_step"].gradient_norm == pytest.approx(alone["last_step"].gradient_norm, rel=1e-3)
    first, second = two_ranks(engine)["margins"]
    assert len(first) == 3 * 8 + 8
    assert torch.equal(first, second)


@pytest.mark.parametrize("case", each_of("ddp, glance", "zero-2, glance"))
def test_ranks_that_encode_different_lengths_match_one_process(two_ranks, one_process_glancing, case, record_property):
    record_property("error", error := error_of(two_ranks(case), one_process_glancing))
    assert error <= 1e-4


def assert_goes_wrong(result, expected):
    if isinstance(result, Exception):
        assert "SIGABRT" in str(result)  # gloo aborts when the ranks' buckets differ in size.
    else:
        assert not error_of(result, expected) <= 1e-2


@pytest.mark.slow_except_on_git
def test_zero_2_goes_wrong_without_the_fix(two_ranks, one_process):
    assert not isinstance(two_ranks("ddp, glance"), Exception)  # the case before it
    assert_goes_wrong(two_ranks("zero-2 unfixed"), one_process)


@pytest.mark.slow
def test_zero_1_goes_wrong_without_the_fix(prepared, one_process, tmp_path):
    case = {"settings": ENGINES["zero-1"], "with_fix": False}
    assert_goes_wrong(on_two_ranks(prepared, {"unfixed": case}, tmp_path)["unfixed"], one_process)


def test_accumulating_twice_makes_the_same_updates_at_the_same_rates_as_two_ranks(two_ranks, prepared):
    rates = run_case(*prepared, TWO_MICRO_BATCHES | SCHEDULE, use_sgd=False)["rates"]
    assert len(rates) == 6
    assert two_ranks("schedule")["rates"] == rates


def check_half_precision(micro, manifest, out, precision, zero_stage=2, **settings):
    run = train(
        micro, manifest, out, engine="deepspeed", zero_stage=zero_stage, precision=precision, micro_batch=4, **settings
    )
    weights = [tensor for name, tensor in weights_of(run).items() if name.endswith(".weight")]
    assert {tensor.dtype for tensor in weights} == {torch.float16 if precision == "fp16" else torch.bfloat16}
    return evaluate(run, "train", metrics=["rouge_l"], tokenizer="python")


def test_bf16_under_deepspeed_trains_and_evaluates_in_fp32(micro, manifest, tmp_path):
    assert check_half_precision(micro, manifest, tmp_path / "run", "bf16", steps=2)["videos"] == 16


def assert_same_size(result, expected):
    """Half-precision weights round an update, but must not shrink or stretch it."""
    assert error_of(result, expected) < 0.5
    assert (result["update"] @ expected / expected.square().sum()).item() == pytest.approx(1, abs=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_half_precision_under_zero_0_makes_the_updates_of_fp32(prepared, one_process, precision):
    with fp16_anywhere():
        result = run_case(*prepared, TWO_MICRO_BATCHES | EVERY_ENGINE["zero-0"] | {"precision": precision})
    assert_same_size(result, one_process)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize("engine", ["torch", "zero-0", "zero-1", "zero-2"])
def test_half_precision_makes_the_updates_of_fp32_on_gpus(prepared, one_process, tmp_path, precision, engine):
    settings = EVERY_ENGINE[engine] | {"precision": precision}
    assert_same_size(run_case(*prepared, TWO_MICRO_BATCHES | settings), one_process)
    if torch.cuda.device_count() > 1:
        cases = {engine: {"settings": TWO_RANKS | settings}}
        assert_same_size(on_two_ranks(prepared, cases, tmp_path)[engine], one_process)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize("stage", [0, 1, 2])
def test_half_precision_under_deepspeed_learns_on_gpus(micro, manifest, tmp_path, precision, stage):
    nproc = min(torch.cuda.device_count(), 2)
    assert (
        check_half_precision(micro, manifest, tmp_path / "run", precision, stage, steps=150, nproc=nproc)["rouge_l"]
        > 30
    )
