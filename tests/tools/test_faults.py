"""Stops, crashes and collisions of `mams train`, on the git backbone."""

import contextlib
import os
import re
import signal
import time

import filelock
import psutil
import pytest

from mams_patches import ranks
from mams_patches.errors import TrainingError, UserError
from mams_patches.hooks import Hooks
from mams_patches.launch import run_on_ranks
from mams_patches.training.checkpoints import chosen_checkpoint, list_checkpoints
from mams_patches.training.run import open_run
from mams_patches.training.run_trainer import RunTrainer
from mams_tools.train import training
from support import backbones, stopping
from support.processes import exit_code, start_python
from support.runs import assert_same_weights, evaluate, request, train, untrained, weights_of

MICRO = backbones.micro("git")


@pytest.fixture
def endless(manifests, tmp_path):
    """Starts a long run. Returns it and its descendants once it has a checkpoint; none may outlive the test."""
    everyone = []

    def start(spawns=True, **settings):
        arguments = MICRO.arguments(steps=10**6, save_every=2, calibration_clips=2, **settings)
        arguments += ["--data", manifests("videos"), "--out", tmp_path / "run"]
        with (tmp_path / "log").open("w") as log:
            process = start_python("-m", "mams_tools", "train", *arguments, stdout=log, spawns=spawns)
        everyone.append(parent := psutil.Process(process.pid))
        deadline = time.monotonic() + 300
        while not any((tmp_path / "run").glob("checkpoints/step-*")):
            assert process.is_alive() and time.monotonic() < deadline, (tmp_path / "log").read_text()
            time.sleep(0.05)
        everyone.extend(parent.children(recursive=True))
        rank_processes = parent.children() if spawns else parent.children()[0].children()
        return process, [each for each in rank_processes if "resource_tracker" not in " ".join(each.cmdline())]

    yield start
    deadline = time.monotonic() + 60
    while (left := [each for each in everyone if is_alive(each)]) and time.monotonic() < deadline:
        time.sleep(0.1)
    for process in left:
        process.kill()
    assert not left


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def last_line(tmp_path):
    return (tmp_path / "log").read_text().strip().splitlines()[-1]


def assert_last_checkpoint_works(tmp_path):
    assert evaluate(open_run(tmp_path / "run"), metrics=["cider"], tokenizer="python")["videos"] == 3


@pytest.mark.parametrize(("number", "nproc"), [(signal.SIGINT, 1), (signal.SIGTERM, 2)])
def test_a_signal_saves_and_stops(endless, tmp_path, number, nproc):
    process, _ = endless(nproc=nproc, workers=1)
    os.killpg(process.pid, number)
    if number == signal.SIGTERM:  # Slurm signals every process, whatever its group.
        for child in psutil.Process(process.pid).children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                child.terminate()
    assert exit_code(process, 120) == 128 + number
    step = list_checkpoints(open_run(tmp_path / "run"))[-1].step
    assert f"stopped and saved at step {step};" in (tmp_path / "log").read_text()
    assert "Traceback" not in (tmp_path / "log").read_text()


def test_a_dead_rank_stops_the_others_and_a_run_cannot_be_shared(endless, manifests, tmp_path):
    process, rank_processes = endless(nproc=2, spawns=False)
    with Hooks() as hooks, pytest.raises(UserError, match="another process is training"):
        hooks.wrap(filelock.FileLock, "acquire", lambda acquire, lock, **options: acquire(lock, timeout=0.5))
        training.train(request(MICRO, manifests("videos"), tmp_path / "run", resume=True))
    rank_processes[1].kill()
    assert exit_code(process, 120) == 1
    assert "mams: rank 1 was killed by SIGKILL" in last_line(tmp_path)
    assert_last_checkpoint_works(tmp_path)


@pytest.mark.slow
def test_no_rank_outlives_a_killed_command(endless):
    process, rank_processes = endless(nproc=2, workers=1)
    assert len(rank_processes) == 2
    process.kill()


@pytest.mark.skipif(not hasattr(psutil.Process, "rlimit"), reason="needs prlimit")
@pytest.mark.slow
def test_a_failed_write_stops_all_ranks_with_the_cause(endless, tmp_path):
    process, rank_processes = endless(nproc=2)
    rank_processes[1].rlimit(psutil.RLIMIT_FSIZE, (100_000, 100_000))  # Writes fail part way, as on a full disk.
    assert exit_code(process, 120) == 1
    assert re.search(r"mams: rank 1: /.*/rank-1\.pt: File too large", last_line(tmp_path))
    assert_last_checkpoint_works(tmp_path)


def test_a_loss_that_is_not_finite_stops_the_run_before_it_is_saved(manifests, tmp_path):
    def spoil(original, trainer, *rest):
        original(trainer, *rest)
        if trainer.update == 3:
            trainer.captioner.model.git.visual_projection.visual_projection[0].bias.data.fill_(float("nan"))

    with Hooks() as hooks, pytest.raises(TrainingError, match="the loss became nan at step 4"):
        hooks.wrap(RunTrainer, "_after_update", spoil)
        train(MICRO, manifests("videos"), tmp_path / "run", steps=8, save_every=2)
    assert chosen_checkpoint(open_run(tmp_path / "run")).step == 2
    assert_last_checkpoint_works(tmp_path)


def test_sharded_engines_resume_exactly_and_evaluate_in_one_process(manifests, tmp_path):
    engines = [
        {"engine": "deepspeed", "zero_stage": 1},
        {"engine": "deepspeed", "zero_stage": 2, "precision": "bf16"},
        {"engine": "deepspeed", "zero_stage": 0, "precision": "bf16"},
        {"engine": "fairscale"},
        {"engine": "apex"},
    ]
    pairs = [
        [
            untrained(
                MICRO, manifests("videos"), tmp_path / f"{index}-{kind}", steps=6, nproc=2, micro_batch=2, **engine
            )
            for kind in "ab"
        ]
        for index, engine in enumerate(engines)
    ]
    run_on_ranks(2, stopping.train_whole_and_interrupted, pairs)
    assert ranks.world_size() == 1
    for (whole, *_), (interrupted, *_) in pairs:
        assert_same_weights(weights_of(interrupted), weights_of(whole))
        assert evaluate(interrupted, metrics=["cider"], tokenizer="python")["step"] == 6


def test_the_best_on_val_and_the_last_are_kept(manifests, tmp_path):
    scores = iter([5.0, 9.0, 7.0, 8.0])
    with Hooks() as hooks:
        hooks.wrap(RunTrainer, "_validate", lambda validate, trainer: validate(trainer) * 0 + next(scores))
        run = train(MICRO, manifests("videos"), tmp_path / "run", epochs=4, save_every=3, checkpoint="best")
    assert [(each.step, each.val_score) for each in list_checkpoints(run)] == [(8, 9.0), (16, 8.0)]
    assert not list(run.checkpoints.rglob("rank-*.pt"))  # Nothing resumes from the best, so it is only weights.
    assert evaluate(run, metrics=["cider"], tokenizer="python")["step"] == 8
