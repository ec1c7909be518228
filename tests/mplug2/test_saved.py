"""Captioning with a checkpoint that upstream's script saved."""

import json
import logging

import pytest
import torch

from mams_core import MamsConfig
from mams_patches.data.manifest import Clip
from mams_patches.errors import UserError
from mams_patches.mplug2.data import script_frames
from mams_patches.upstream.script import loaded_script
from mplug2.inputs import SCRIPT
from support.saved import alone, evaluated_captions, loaded_captions, source_of


def scripts_result(checkpoint, inputs, epoch=0):
    rows = json.loads((checkpoint.parent / f"result/caption_result_epoch{epoch}.json").read_text())
    return [inputs.folder / "videos" / f"{row['video_id']}.mp4" for row in rows], [row["pred_caption"] for row in rows]


def test_a_baseline_needs_only_what_upstream_saves(checkpoint, inputs, tmp_path):
    files, expected = scripts_result(checkpoint, inputs)
    assert all(expected)
    copy = alone(checkpoint, tmp_path)
    assert loaded_captions(copy, inputs.checkout, files) == expected

    torch.save({"module": torch.load(copy)["model"]}, copy)
    with pytest.raises(UserError, match="add --set frames=VALUE --set heads=VALUE"):
        source_of(copy, inputs.checkout)
    copy.with_name("config.yaml").write_bytes(checkpoint.with_name("config.yaml").read_bytes())
    assert source_of(copy, inputs.checkout).run.settings["prompt"] == ""


def test_mams_is_found_with_or_without_the_sidecar(script, inputs, command, tmp_path, caplog):
    flags = ("--mams-method=mams-learned", "--mams-small-layers=1", "--mams-fix-prompt", "--temporal_downsampling")
    script(tmp_path, *flags)
    files, expected = scripts_result(checkpoint := tmp_path / "checkpoint_best.pth", inputs)
    assert all(expected)
    assert loaded_captions(checkpoint, inputs.checkout, files) == expected

    copy, clips = alone(checkpoint, tmp_path), [Clip(file.stem, "test", ("a",), video=file) for file in files]
    assert source_of(copy, inputs.checkout).config == MamsConfig.for_method(
        "mams-learned", small_layers=1, small_frames=2
    )
    assert "fix_prompt=False" in caplog.text
    with caplog.at_level(logging.INFO):
        assert evaluated_captions(command, copy, inputs.checkout, clips, tmp_path, "--set=fix_prompt=true") == expected
    assert "missing (mams." not in caplog.text


def test_the_script_trains_with_the_glance_and_its_checkpoint_asks_for_the_method(script, inputs, tmp_path):
    script(tmp_path, "--mams-method=mams-glance", "--mams-coverage=-2")
    files, expected = scripts_result(checkpoint := tmp_path / "checkpoint_best.pth", inputs)
    assert all(expected)
    assert source_of(checkpoint, inputs.checkout).config == MamsConfig.for_method("mams-glance", coverage=-2)
    assert loaded_captions(checkpoint, inputs.checkout, files) == expected
    with pytest.raises(UserError, match="--set router=glance"):
        source_of(copy := alone(checkpoint, tmp_path), inputs.checkout)
    assert source_of(copy, inputs.checkout, router="glance").config.glances


@pytest.mark.slow
def test_captions_that_depend_on_the_video_are_the_scripts(script, inputs, tmp_path):
    flags = ("--mams-method=mams", "--mams-fix-prompt", "--accum_steps=1", "--no_randaug")
    script(tmp_path, *flags, rate=0.005, epochs=2, train_file=str(inputs.folder / "long.jsonl"))
    files, expected = scripts_result(checkpoint := tmp_path / "checkpoint_01.pth", inputs, 1)
    assert len(set(expected)) > 1
    assert loaded_captions(checkpoint, inputs.checkout, files) == expected


def test_the_frames_are_the_scripts(inputs):
    with loaded_script(inputs.checkout, SCRIPT, [], main=False):
        from dataset.video_utils.utils import get_frame_indices

    for available in (1, 3, 4, 7, 8, 101):
        assert script_frames(available, 4).tolist() == get_frame_indices(4, available, "middle")
