"""Every backbone on a device that only pretends to be a GPU."""

import importlib

import pytest
import torch

import mams
from mams_patches.data.manifest import read_manifest
from support import backbones
from support import pretend_cases as cases


@pytest.fixture(scope="module")
def run(micro, learnt_run):
    return learnt_run(micro.name).folder


@pytest.fixture(scope="module")
def videos(manifest):
    return [clip.video or clip.features for clip in read_manifest(manifest)[:2]]


def test_a_run_captions_alike_on_both_devices_and_keeps_to_the_one_asked_for(on_pretend_device, run, videos):
    expected, uses = on_pretend_device(cases.caption_on_the_cpu, run, videos)
    found, _ = on_pretend_device(cases.caption, run, videos, {})
    assert [text for text, _ in found] == expected and all(expected) and uses == 0


def test_a_step_of_a_search_reads_the_device_at_most_twice(on_pretend_device, micro, run, videos):
    searcher, options = f"mams_patches.{micro.name}.captioner", {"beams": 3, "max_tokens": 4}
    if hasattr(importlib.import_module(searcher), "beam_search"):
        reads = on_pretend_device(cases.reads_by_step, run, videos, {}, searcher, **options)
    else:
        reads = on_pretend_device(cases.reads_by_step_of_generate, run, videos, {}, **options)
    assert max(reads) <= 2


@pytest.mark.parametrize("decoder", ["fast", "upstream"])
def test_scores_that_are_not_numbers_are_never_a_caption(run, videos, decoder):
    def spoil(module, inputs, result):
        return result * torch.inf if isinstance(module, torch.nn.Linear) else None

    with (
        torch.nn.modules.module.register_module_forward_hook(spoil),
        pytest.raises(mams.UserError, match="not numbers"),
    ):
        mams.load(run, decoder=decoder).caption(videos[0], module="large")


@pytest.mark.parametrize("method", ["mams", pytest.param("mams-learned", marks=pytest.mark.slow)])
def test_git_trains_in_half_precision(on_pretend_device, manifests, tmp_path, method):
    arguments = backbones.micro("git"), manifests("videos"), tmp_path / "run", method
    _, results, _ = on_pretend_device(cases.train, *arguments, precision="fp16", steps=1, calibration_clips=2)
    assert ("pretend", torch.float16) in results and {device for device, _ in results} == {"pretend"}
