"""`mams regress`, and the update check before a paper-size run."""

import json
import math
import shutil

import pytest
import torch

from mams_patches import ranks
from mams_patches.errors import UserError
from mams_patches.models.writer import packages_with
from mams_patches.training import engines
from mams_patches.training.engines.native import TorchEngine
from mams_patches.training.settings import EngineSettings
from mams_tools.regress.checks import compare_captions, compare_gradients
from mams_tools.train.update_check import compare_update, require_right_update
from support.backbones import NAMES, checkout_or_skip, micro, pristine_copy
from support.commands import refusal

ZERO_0 = {"engine": "deepspeed", "zero_stage": 0, "precision": "fp16"}


@pytest.fixture
def regress(command, capsys):
    """The checks by name. The exit status must agree with them."""

    def run(*arguments):
        try:
            result, status = json.loads(command("regress", *arguments, "--json")), 0
        except SystemExit as stop:
            result, status = json.loads(capsys.readouterr().out), stop.code
        assert status == int(not result["passed"]) == int(not all(each["passed"] for each in result["checks"]))
        return {each["name"]: each for each in result["checks"]}

    return run


def failed(checks):
    return [name for name, check in checks.items() if not check["passed"]]


@pytest.fixture
def update_alone(monkeypatch):
    """As for a backbone without a `regression` module."""
    monkeypatch.setattr("mams_tools.regress.checks.packages_with", lambda module: [])


@pytest.fixture
def deepspeed_in_fp16(monkeypatch):
    """It runs on a CPU once its accelerator, and our own check, allow it to."""
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    kind = type(pytest.importorskip("deepspeed.accelerator").get_accelerator())
    monkeypatch.setattr(kind, "is_fp16_supported", lambda self: True)
    monkeypatch.setattr(kind, "supported_dtypes", lambda self: [torch.float32, torch.bfloat16, torch.float16])
    monkeypatch.setattr(engines, "check_engine", lambda settings: None)
    ranks.start_process_group()


def unmend_zero_0(monkeypatch):
    from mams_patches.training.engines.zero import DeepSpeedEngine

    monkeypatch.setattr(DeepSpeedEngine, "differentiate", lambda self, loss: self.wrapped.backward(loss))


@pytest.mark.parametrize("name", NAMES)
def test_an_untouched_backbone_passes(regress, name):
    checks = regress(*micro(name).arguments())
    assert failed(checks) == [] and "update" in checks
    if name in packages_with("regression"):
        assert {"loss", "gradients", "captions"} < checks.keys()
        assert "1 distinct" not in checks["captions"]["note"]


@pytest.mark.parametrize(
    ("name", "file", "old", "new"),
    [
        ("univl", "modules/until_module.py", "x * 0.5 * (1.0", "x * 0.51 * (1.0"),
        pytest.param("swinbert", "src/layers/bert/modeling_bert.py", "* 0.5", "* 0.51", marks=pytest.mark.slow),
        pytest.param("mplug2", "models/clip/model.py", "1.702", "1.71", marks=pytest.mark.slow),
    ],
)
def test_one_changed_line_of_the_model_fails(regress, tmp_path, name, file, old, new):
    """Each is a constant of an activation function."""
    checkout = shutil.copytree(checkout_or_skip(name), tmp_path / "edited")
    (checkout / file).write_text((checkout / file).read_text().replace(old, new, 1))
    checks = regress(*micro(name).arguments(), "--checkout", checkout)
    assert "gradients" in failed(checks) and checks["update"]["passed"]


def test_a_fault_of_the_fast_decoder_fails(regress, monkeypatch):
    from mams_patches.univl.fast import CachedDecoder

    right = CachedDecoder.__call__
    monkeypatch.setattr(CachedDecoder, "__call__", lambda self, ids: right(self, ids[:, -1:]))  # no positions
    monkeypatch.setattr("mams_tools.regress.checks.check_against_reference", lambda *arguments: [])
    assert failed(regress(*micro("univl").arguments())) == ["fast decoder"]


def test_the_zero_0_fault_fails(regress, update_alone, deepspeed_in_fp16, monkeypatch):
    arguments = micro("git").arguments(**ZERO_0)
    checks = regress(*arguments)
    assert list(checks) == ["update"] and failed(checks) == []
    require_right_update(EngineSettings(**ZERO_0))
    unmend_zero_0(monkeypatch)
    assert regress(*arguments)["update"]["difference"] == pytest.approx(1, abs=0.01)
    with pytest.raises(UserError, match="deepspeed ZeRO-0 in fp16 is off by 100%"):
        require_right_update(EngineSettings(**ZERO_0))


@pytest.mark.parametrize("engine", ["torch", "deepspeed"])
def test_updates_that_fp16_skips_are_no_difference(deepspeed_in_fp16, engine):
    model, calls = torch.nn.Linear(4, 4), []

    def steep(inputs):
        calls.append(inputs)
        return 20 * model(inputs).float().sum()

    settings = EngineSettings(engine=engine, precision="fp16")
    error, tolerance = compare_update(settings, model, steep, [torch.ones(1, 4)])
    assert error <= tolerance and len(calls) > 5


@pytest.mark.parametrize("factor", [0.5, 2, 65536, math.nan])
def test_a_wrong_update_stops_a_paper_size_run(command, manifests, tmp_path, monkeypatch, factor):
    monkeypatch.setattr(TorchEngine, "differentiate", lambda self, loss: (factor * loss).backward())
    arguments = [*micro("git").arguments(from_scratch=True, checkpoint="last", workers=0), "--size=paper"]
    message = refusal(command, "train", *arguments, "--data", manifests("videos"), "--out", tmp_path / "run")
    assert "an update under torch in fp32 is off by" in message
    assert not (tmp_path / "run").exists()


def test_a_run_with_mams_gives_its_large_model(command, regress, manifests, tmp_path):
    data = ("--data", manifests("features"))
    command("train", *micro("univl").arguments(steps=2), *data, "--out", tmp_path / "run")
    assert failed(regress("--backbone=univl", "--weights", tmp_path / "run", *data, "--set=precision=bf16")) == []


def test_a_checkout_without_git_is_refused(command, tmp_path):
    checkout = pristine_copy("univl", tmp_path / "unpacked")
    assert "use a git checkout" in refusal(command, "regress", "--backbone=univl", "--checkout", checkout)


def test_only_a_caption_that_differs_after_every_nudge_counts():
    draws = iter([(["a", "x", "x"], ["a", "b", "c"]), (["x", "b", "x"], ["a", "b", "c"])])
    check = compare_captions("captions", "upstream", (["x", "x", "x"], ["a", "b", "c"]), lambda: next(draws))
    assert check.difference == 1 and "2 tied" in check.note


@pytest.mark.parametrize(
    ("ours", "passes"),
    [
        ({"weight": torch.ones(9) + 1e-5, "key_bias": torch.full((3,), -1e-8)}, True),
        ({"weight": torch.ones(9) * 1.01}, False),
        ({"weight": torch.ones(9), "key_bias": torch.full((3,), math.nan)}, False),
        ({"weight": torch.ones(9), "added": torch.ones(2)}, False),
        ({"weight": torch.ones(8)}, False),
    ],
)
def test_gradients_may_differ_by_rounding_alone(ours, passes):
    theirs = {"weight": torch.ones(9), "key_bias": torch.full((3,), 1e-8)}
    assert compare_gradients(ours, theirs, "upstream", "cuda").passed == passes
