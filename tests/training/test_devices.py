"""Choosing the device and the precision, with the GPU's part played by a mock."""

import pytest
import torch

from mams_patches.errors import UserError
from mams_patches.hooks import Hooks
from mams_patches.models.precision import (
    check_gpu_for_paper_size,
    choose_device,
    computing_in,
    gpu_fault,
    run_precision,
    warn_of_gpu_fault,
)
from mams_patches.upstream.script import run_on_any_device
from mams_tools import doctor
from mams_tools.train.planning import default_size
from support import backbones
from support.commands import refusal

CPU, CUDA = torch.device("cpu"), torch.device("cuda")


@pytest.fixture
def broken_driver(tmp_path, monkeypatch):
    def init():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 9000). Please update it.")

    (card := tmp_path / "pci" / "0000:01:00.0").mkdir(parents=True)
    (card / "vendor").write_text("0x10de\n")
    (card / "class").write_text("0x030200\n")
    monkeypatch.setattr("mams_patches.models.precision.PCI_DEVICES", card.parent)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", init)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    warn_of_gpu_fault.cache_clear()
    yield card
    warn_of_gpu_fault.cache_clear()


def start_a_script():
    with Hooks() as hooks:
        run_on_any_device(hooks)


@pytest.mark.parametrize("choose", [lambda: choose_device("auto"), lambda: default_size(False), start_a_script])
def test_a_broken_driver_is_named_wherever_the_cpu_takes_over(broken_driver, caplog, choose):
    choose()
    assert "running on the CPU" in caplog.text and "driver on your system is too old" in caplog.text


@pytest.mark.parametrize(
    ("build", "cause", "cure"), [("13.0", "too old", "nvidia-smi"), (None, "this torch has no CUDA", "pip install")]
)
def test_doctor_tells_a_broken_driver_from_a_torch_without_cuda(broken_driver, monkeypatch, build, cause, cure):
    monkeypatch.setattr(torch.version, "cuda", build)
    check = doctor._gpu()
    assert not check.ok and cause in check.detail and cure in check.mend


def test_the_paper_size_refuses_a_broken_driver(broken_driver, command, manifests, tmp_path):
    arguments = [*backbones.micro("git").arguments(from_scratch=True, steps=1), "--size", "paper"]
    message = refusal(command, "train", *arguments, "--data", manifests("videos"), "--out", tmp_path / "run")
    assert "too old" in message and "CUDA_VISIBLE_DEVICES=-1" in message
    assert not (tmp_path / "run").exists()


def test_a_hidden_gpu_or_another_card_is_no_fault(broken_driver, monkeypatch, caplog):
    with pytest.raises(UserError):
        check_gpu_for_paper_size()
    with monkeypatch.context() as hidden:
        hidden.setenv("CUDA_VISIBLE_DEVICES", "-1")
        assert gpu_fault() is None
    (broken_driver / "class").write_text("0x060400\n")  # a bridge
    check_gpu_for_paper_size()
    assert "the paper size trains on the CPU" in caplog.text


@pytest.mark.parametrize(
    ("has_bf16", "expected"), [(True, ["tf32", "bf16", "fp16"]), (False, ["tf32", "tf32", "fp16"])]
)
def test_a_run_captions_as_it_trained_on_a_gpu_and_in_fp32_elsewhere(monkeypatch, has_bf16, expected):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: has_bf16)
    trained = ["fp32", "bf16", "fp16"]
    assert [run_precision("auto", each, CUDA) for each in trained] == expected
    assert {run_precision("auto", each, torch.device(name)) for each in trained for name in ("cpu", "mps")} == {"fp32"}
    assert {run_precision("fp32", each, CUDA) for each in trained} == {"fp32"}


def test_tf32_is_on_only_while_a_gpu_captions():
    matmul = torch.backends.cuda.matmul
    before = matmul.fp32_precision
    for precision, device, expected in [("tf32", CUDA, "tf32"), ("fp32", CUDA, before), ("bf16", CPU, before)]:
        with computing_in(precision, device):
            assert matmul.fp32_precision == expected
        assert matmul.fp32_precision == before != "tf32"
