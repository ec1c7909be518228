"""Patched mPLUG-2 against unpatched mPLUG-2, each in a process of its own, from the same weights and seed."""

import contextlib
import functools
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from mams_patches.data.manifest import Clip, write_manifest
from mams_patches.mplug2.clip import convert_archive
from mams_patches.mplug2.regression import record_script
from mams_patches.training.trainer import Trainer
from mams_patches.upstream.patching import apply_series
from mams_tools.regress.processes import record
from mams_tools.train.planning import Request
from mams_tools.train.training import train
from mplug2.inputs import make_inputs
from regression import transformers4
from regression.comparing import assert_identical, assert_meaningful, largest_gap
from support.backbones import micro, pristine_copy

ALL_LARGE = ("--mams-method=mams", "--mams-epsilon=1", "--mams-within-weight=0", "--mams-cross-weight=0")
OLD_PACKAGES = ("transformers==4.14.1", "huggingface_hub==0.4.0", "sacremoses", "joblib", "six", "requests")
RATE = 0.005


@pytest.fixture(scope="module")
def upstream(tmp_path_factory, manifests):
    """`script(checkout, *flags)` starts from weights that unpatched mPLUG-2 trained until its captions differed."""
    folder = tmp_path_factory.mktemp("mplug2")
    inputs = make_inputs(folder, pristine_copy("mplug2", folder / "unpatched"), manifests("videos"))
    apply_series("mplug2", pristine_copy("mplug2", folder / "patched"))

    def run(checkout, config, *flags, old=None):
        """`old` is a folder that holds transformers 4."""
        arguments = (folder / checkout, [*inputs.arguments(config, folder / "out"), *flags])
        with contextlib.chdir(folder):  # where upstream looks for CLIP
            if old is None:
                return record(record_script, *arguments)
            return record(transformers4.record_script, old, *arguments, fresh=True)

    long = {"train_file": str(folder / "long.jsonl"), "batch_size_train": 2, "use_checkpoint": False}
    # Without the prompt, as in pretraining: that is what teaches the first words after [CLS].
    pretraining = run("unpatched", inputs.config("long.yaml", rate=RATE, epochs=3, **long), "--no_prompt")
    state = (folder / "out" / "checkpoint_02.pth").rename(folder / "state.pth")
    short = inputs.config("short.yaml", rate=1e-4, epochs=2)
    script = functools.cache(lambda name, *flags, **old: run(name, short, f"--checkpoint={state}", *flags, **old))
    return SimpleNamespace(script=script, run=run, inputs=inputs, pretraining=pretraining, short=short)


def test_off_is_bit_identical(upstream):
    baseline, ours = upstream.script("unpatched"), upstream.script("patched")
    assert_meaningful(baseline)
    assert_identical(ours, baseline)
    assert ours.rates == baseline.rates
    assert any(name.startswith("fusion_encoder.") for name in baseline.initial)


def test_only_tensors_without_a_gradient_are_left_out(upstream):
    kept = {name for name, tensor in upstream.script("patched").initial.items() if tensor.is_floating_point()}
    tied = {"text_decoder.cls.predictions.decoder.weight", "text_decoder.cls.predictions.decoder.bias"}
    assert kept - tied == upstream.script("unpatched").gradients.keys()


def test_all_large_without_diversity_agrees(upstream):
    ours, baseline = upstream.script("patched", *ALL_LARGE), upstream.script("unpatched")
    assert any(name.startswith("mams.small.") for name in ours.gradients)
    assert largest_gap(ours, baseline) <= 1e-6
    assert ours.captions == baseline.captions


def test_on_differs(upstream):
    ours = upstream.script("patched", "--mams-method=mams", "--mams-small-layers=1")
    assert largest_gap(ours, upstream.script("unpatched")) > 1e-3
    assert any(gradient.any() for name, gradient in ours.gradients.items() if name.startswith("mams.small."))


def test_mams_train_has_the_rates_of_upstreams_loop(upstream, manifests, tmp_path, monkeypatch):
    """Upstream accumulated twice, and this run does not. An epoch has 60 updates in both, and so one dip."""
    rates, note_step = [], Trainer._note_step

    def note_rate(trainer):
        rates.append(trainer.engine.optimizer.param_groups[0]["lr"])
        note_step(trainer)

    monkeypatch.setattr(Trainer, "_note_step", note_rate)
    manifest = tmp_path / "manifest.jsonl"
    video = manifests("videos").with_name("train-0.mkv")
    write_manifest(manifest, [Clip("a", "train", ("a ball",) * 60, video=video)])
    settings = micro("mplug2").settings | {"batch_size": 1, "epochs": 3, "learning_rate": RATE, "warmup_steps": 2}
    train(Request(tmp_path / "run", manifest, "mplug2", "baseline", "tiny", settings=settings))
    assert rates[50] < rates[49] / 2 < rates[51]
    assert rates == upstream.pretraining.rates


@pytest.fixture(scope="module")
def old_transformers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("old")
    install = [sys.executable, "-m", "pip", "install", "--quiet", f"--target={folder}"]
    subprocess.run([*install, "--no-deps", *OLD_PACKAGES[:-1]], check=True)
    subprocess.run([*install, OLD_PACKAGES[-1]], check=True)
    return folder


@pytest.mark.slow
def test_training_is_bit_identical_to_transformers_4(upstream, old_transformers):
    baseline = upstream.script("unpatched", old=old_transformers)
    assert_meaningful(baseline)
    assert_identical(upstream.script("patched"), baseline)


@pytest.mark.slow
def test_bert_and_clip_load_as_under_transformers_4(upstream, old_transformers):
    archive = upstream.inputs.archive
    convert_archive(archive, archive.with_name("ViT-L-14.safetensors"))
    theirs = upstream.run("unpatched", upstream.short, "--evaluate", old=old_transformers).initial
    ours = upstream.run("patched", upstream.short, "--evaluate").initial
    random = ("crossattention", "latents", "lmhra", "visn_fc")
    loaded = [name for name in ours if not any(part in name for part in random)]
    assert len(loaded) > 80
    assert [name for name in loaded if not torch.equal(ours[name], theirs[name])] == []
