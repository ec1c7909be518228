"""A run's files give the right result, or one line that names them."""

import json
import shutil
from pathlib import Path

import pytest

from mams_patches.data.manifest import read_manifest
from mams_patches.training.run import open_run
from support import backbones, faults
from support.runs import assert_same_weights, killed, train, weights_of

RELEASE = Path(__file__).parents[1] / "release" / "0.1"
EACH = [pytest.param(name, marks=() if name == "git" else pytest.mark.slow) for name in backbones.NAMES]
SETTINGS = {"steps": 2, "save_every": 1, "calibration_clips": 2}


@pytest.fixture(scope="module", params=EACH)
def micro(request):
    return backbones.micro(request.param)


@pytest.fixture(scope="module")
def stopped(micro, manifest, tmp_path_factory):
    return killed(1, micro, manifest, tmp_path_factory.mktemp("stored") / "run", **SETTINGS).folder


@pytest.fixture
def run(stopped, tmp_path):
    return shutil.copytree(stopped, tmp_path / "run")


def captioning(command, run, manifest):
    clip = read_manifest(manifest)[-1]
    return lambda: json.loads(command("caption", run, clip.video or clip.features, "--max-tokens", 4, "--json"))


def resuming(command, run, manifest):
    def resume():
        command("train", "--resume", "--out", run, "--data", manifest)
        return {name: tensor.tolist() for name, tensor in weights_of(open_run(run)).items()}

    return resume


def test_captioning_names_each_damaged_file(command, run, manifest):
    faults.assert_each_file_is_named_or_not_needed(run, captioning(command, run, manifest), faults.is_needed_to_caption)


def test_resuming_names_each_damaged_file(command, run, manifest):
    assert list(run.rglob("rank-0.pt"))
    faults.assert_each_file_is_named_or_not_needed(run, resuming(command, run, manifest), faults.is_needed_to_resume)


def test_a_run_of_the_first_release_names_what_shows_without_checksums(command, micro, tmp_path):
    run = shutil.copytree(RELEASE / "runs" / micro.name, tmp_path / "run")
    manifest = RELEASE / "data" / f"{micro.data}.jsonl"
    # mPLUG-2's assets do not say how many words there are.
    damages = ["removed", "emptied", "zeroed", *["cut short", "cut at a line"] * (micro.name != "mplug2")]
    use = captioning(command, run, manifest)
    faults.assert_each_file_is_named_or_not_needed(run, use, faults.is_needed_to_caption, damages)


def test_a_run_that_died_before_its_first_checkpoint_is_resumed_or_started_again(micro, manifest, run, tmp_path):
    expected = weights_of(train(micro, manifest, run, resume=True))
    for resume in (True, False):
        dead = killed(0, micro, manifest, tmp_path / str(resume), **SETTINGS, learning_rate=100.0)
        rate = open_run(run).settings["learning_rate"]
        again = train(micro, manifest, dead.folder, resume=resume, **SETTINGS, learning_rate=rate)
        assert again.settings["learning_rate"] == rate
        assert_same_weights(weights_of(again), expected)


def test_captioning_needs_no_cache(command, run, manifest, tmp_path, monkeypatch):
    evaluate = ("evaluate", run, "--data", manifest, "--metrics", "cider", "--tokenizer", "python", "--skip-bad")
    expected = captioning(command, run, manifest)(), command(*evaluate)
    (tmp_path / "file").touch()
    monkeypatch.setenv("MAMS_CACHE_DIR", str(tmp_path / "file" / "cache"))  # Not even root can write there.
    assert (captioning(command, run, manifest)(), command(*evaluate)) == expected
