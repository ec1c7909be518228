import pickle
import signal

import pytest

from mams_patches.hooks import Hooks
from mams_patches.training.checkpoints import list_checkpoints
from mams_patches.training.run import open_run
from mams_patches.training.run_trainer import RunTrainer
from mams_tools.train import training
from support import backbones, crashing
from support.processes import run_python
from support.runs import assert_same_weights, request, train, weights_of


def crash(how, made, number):
    (pickled := made.out.with_name("request")).write_bytes(pickle.dumps(made))
    done = run_python("-m", crashing.__name__, how, pickled, number)
    return done.returncode, done.stderr + done.stdout


def test_a_run_killed_mid_epoch_resumes_to_the_same_weights(micro, manifest, tmp_path):
    settings = {"steps": 10, "batch_size": 8, "save_every": 3, "workers": 2}  # four steps an epoch
    made = request(micro, manifest, tmp_path / "killed", resume=True, **settings)
    status, log = crash("kill_after_step", made, 7)
    assert status == -signal.SIGKILL, log
    assert [checkpoint.step for checkpoint in list_checkpoints(open_run(made.out))] == [6]
    expected = weights_of(train(micro, manifest, tmp_path / "whole", **settings))

    steps = []
    with Hooks() as hooks:
        hooks.wrap(
            RunTrainer, "_after_update", lambda after, self, *rest: (steps.append(self.update), after(self, *rest))
        )
        training.train(made)
    assert steps == [7, 8, 9, 10]
    assert_same_weights(weights_of(open_run(made.out)), expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", backbones.NAMES)
def test_a_run_killed_at_twenty_random_moments_always_resumes(name, manifests, tmp_path):
    micro = backbones.micro(name)
    settings = {"steps": 150, "save_every": 1, "calibration_clips": 2}
    made = request(micro, manifests(micro.data), tmp_path / "killed", resume=True, **settings)
    status, log = crash("kill_at_random", made, 20)
    assert status == 0, log
    assert int(log.split()[-1].split("]")[-1]) > 0, "no kill fell during a save"
    training.train(made)
    whole = train(micro, made.data, tmp_path / "whole", **settings | {"save_every": None})
    assert_same_weights(weights_of(open_run(made.out)), weights_of(whole))
    assert [path.name for path in (made.out / "checkpoints").iterdir()] == ["step-000000150"]


@pytest.mark.slow
def test_a_run_stopped_in_its_last_step_is_finished_by_resuming(micro, manifest, tmp_path):
    settings = {"steps": 2, "checkpoint": "best"}
    with Hooks() as hooks, pytest.raises(SystemExit):
        hooks.wrap(
            RunTrainer,
            "_note_step",
            lambda note, self: (self.update and signal.raise_signal(signal.SIGTERM), note(self)),
        )
        train(micro, manifest, tmp_path / "stopped", **settings)
    resumed = train(micro, manifest, tmp_path / "stopped", resume=True)
    whole = train(micro, manifest, tmp_path / "whole", **settings)
    assert [(each.val_score, each.final) for each in list_checkpoints(resumed)] == [
        (list_checkpoints(whole)[0].val_score, True)
    ]
    assert_same_weights(weights_of(resumed), weights_of(whole))
