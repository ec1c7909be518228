"""Permissions, disks and memory, and what a run's records hold, on the git backbone."""

import json
import os
import shutil
import stat
import tempfile
from pathlib import Path

import filelock
import numpy as np
import pytest
import torch

import mams
from mams_patches.errors import UserError, exit_on_error
from mams_patches.git.captioner import GitCaptioner
from mams_patches.hooks import Hooks
from mams_patches.models.weights import read_weights, save_weights
from mams_patches.training import checkpoints
from mams_patches.training.checkpoints import chosen_checkpoint
from mams_patches.training.run import open_run
from support import backbones, faults
from support.commands import refusal
from support.runs import killed, train

MICRO = backbones.micro("git")
RELEASE = Path(__file__).parents[1] / "release" / "0.1"
SETTINGS = {"steps": 2, "save_every": 1, "calibration_clips": 2}
WEIGHTS = "checkpoints/step-000000001/model.safetensors"


@pytest.fixture(scope="module")
def stopped(manifests, tmp_path_factory):
    """Made under the umask 027."""
    before = os.umask(0o027)
    try:
        return killed(1, MICRO, manifests("videos"), tmp_path_factory.mktemp("stored") / "run", **SETTINGS).folder
    finally:
        os.umask(before)


@pytest.fixture
def run(stopped, tmp_path):
    return shutil.copytree(stopped, tmp_path / "run")


@pytest.fixture
def failure(command, capsys):
    """The last line of a command that ends with the status of a fault."""

    def invoke(*arguments):
        with pytest.raises(SystemExit, match=r"^1$"), exit_on_error():
            command(*arguments)
        return capsys.readouterr().err.splitlines()[-1]

    return invoke


def test_every_file_follows_the_umask(stopped):
    modes = {path: stat.S_IMODE(path.stat().st_mode) for path in (stopped, *stopped.rglob("[!.]*"))}
    assert stopped / WEIGHTS in modes
    assert modes == {path: 0o750 if path.is_dir() else 0o640 for path in modes}


@pytest.mark.parametrize("name", ["git", "new"])
def test_what_an_account_may_not_read_is_not_called_damaged(stopped, name):
    with tempfile.TemporaryDirectory() as temporary:  # No other account can enter `tmp_path`.
        run = shutil.copytree(stopped if name == "new" else RELEASE / "runs" / name, Path(temporary, "run").resolve())
        paths = [run, *(path for path in run.rglob("*") if path.is_dir() or faults.is_needed_to_caption(path))]
        for path in (run.parent, *paths):
            path.chmod(0o755)
        mams.load(run)
        for path in (path for path in paths if path.name not in ("logs", "metrics", "predictions")):
            path.chmod(0)
            with faults.without_privileges(), pytest.raises(UserError) as caught:
                mams.load(run)
            path.chmod(0o755)
            assert f"this account may not read {path};" in str(caught.value)


def test_weights_are_verified_before_another_run_starts_from_them_or_a_finished_one_is_reported(run, manifests):
    weights = chosen_checkpoint(train(MICRO, manifests("videos"), run, resume=True)).weights
    save_weights({name: torch.zeros_like(each) for name, each in read_weights(weights).items()}, weights)
    for out, options in ((run.with_name("next"), {"weights": str(run)}), (run, {"resume": True})):
        with pytest.raises(UserError, match=r"model\.safetensors is damaged: it differs from its recorded checksum"):
            train(MICRO, manifests("videos"), out, **options)


def test_a_crash_while_a_checkpoint_is_amended_does_not_make_it_look_damaged(run):
    opened = open_run(run)
    for crashes in (True, False):
        amending = checkpoints.amended(opened, chosen_checkpoint(opened), 1.0, False)
        weights = amending.__enter__()
        save_weights({name: each + 1 for name, each in read_weights(weights).items()}, weights)
        if not crashes:
            amending.__exit__(None, None, None)
        chosen_checkpoint(opened).verify(rank_count=1)
    assert chosen_checkpoint(opened).checksums.keys() == {"model.safetensors", "rank-0.pt"}


@pytest.mark.parametrize("how", faults.DAMAGES)
def test_the_first_releases_optimiser_state_is_checked_without_a_checksum(command, tmp_path, how):
    run = shutil.copytree(RELEASE / "runs" / "unfinished", tmp_path / "run")
    faults.damage(state := next(run.rglob("rank-0.pt")), how)
    data = RELEASE / "data" / "videos.jsonl"
    assert f"{state} is " in refusal(command, "train", "--resume", "--out", run, "--data", data)


@pytest.mark.parametrize(
    ("file", "key", "value"),
    [("run.json", "settings", []), ("run.json", "mams", 3), ("checkpoints/*/checkpoint.json", "step", None)],
)
def test_a_record_with_a_wrong_or_missing_entry_is_named(command, run, file, key, value):
    record = json.loads((path := next(run.glob(file))).read_text())
    for changed in (record | {key: value}, {name: each for name, each in record.items() if name != key}):
        path.write_text(json.dumps(changed))
        line = refusal(command, "evaluate", run)
        assert f"{path} is damaged" in line and key in line


@pytest.mark.parametrize("mine", ["notes.txt", "assets/model/config.json", "checkpoints/copy.safetensors"])
def test_a_run_without_a_checkpoint_is_kept_if_it_holds_anything_else(run, manifests, mine):
    shutil.rmtree(run / "checkpoints")
    (run / mine).parent.mkdir(exist_ok=True)
    (run / mine).write_text("mine")
    with pytest.raises(UserError, match="never overwritten"):
        train(MICRO, manifests("videos"), run)


def test_a_run_on_its_way_to_a_first_checkpoint_is_not_replaced(run, manifests):
    shutil.rmtree(run / "checkpoints")
    before = open_run(run)
    with before.locked(), Hooks() as hooks, pytest.raises(UserError, match="another process is training"):
        hooks.wrap(filelock.FileLock, "acquire", lambda acquire, lock, timeout: acquire(lock, 0))
        train(MICRO, manifests("videos"), run, steps=3)
    assert open_run(run) == before


def test_only_settings_that_leave_the_model_alone_change_on_resuming_and_only_before_a_checkpoint(run, manifests):
    with pytest.raises(UserError, match="not 2; a changed run needs a new --out"):
        train(MICRO, manifests("videos"), run, resume=True, micro_batch=2)
    shutil.rmtree(run / "checkpoints")
    with pytest.raises(UserError, match="not 64; without --resume, it starts again"):
        train(MICRO, manifests("videos"), run, resume=True, width=64)


def test_a_full_disk_names_the_file(failure, run, manifests):
    with faults.file_size_limit(20_000):
        line = failure("train", "--resume", "--out", run, "--data", manifests("videos"))
    assert line == f"mams: {run}/checkpoints/partial-2/model.safetensors: File too large"
    assert chosen_checkpoint(open_run(run)).step == 1


@pytest.mark.parametrize("allocate", [lambda: torch.empty(2**60, dtype=torch.uint8), lambda: np.empty(2**60, np.uint8)])
def test_a_lack_of_memory_names_the_settings(failure, run, manifests, monkeypatch, allocate):
    monkeypatch.setattr(GitCaptioner, "_pixels", lambda *_: allocate())
    line = failure("train", "--resume", "--out", run, "--data", manifests("videos"))
    assert line.startswith("mams: there is not enough memory for another 1") and "lower micro_batch from 8" in line
    line = failure("caption", run, manifests("videos").parent)
    assert line.endswith(f"eval_batch_size from 64 in {run / 'run.json'}")


def test_a_hundred_thousand_frames_are_refused_before_anything_is_written(command, manifests, tmp_path, monkeypatch):
    monkeypatch.setenv("MAMS_CACHE_DIR", str(tmp_path / "cache"))
    arguments = ("--data", manifests("videos"), "--out", tmp_path / "run", *MICRO.arguments(frames=100000))
    assert "frames=100000 is refused" in refusal(command, "train", *arguments)
    assert not any(tmp_path.iterdir())
