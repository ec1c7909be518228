"""For ranks: each pair of runs is trained, one straight through and one with a stop and a resume."""

import os
import signal

import pytest

from mams_patches import ranks
from mams_patches.hooks import Hooks
from mams_patches.training.run_trainer import RunTrainer
from mams_tools.train.training import _train_rank


def _signal_one_rank_in_step_three(original, trainer):
    if trainer.update == 2 and ranks.rank() == 1:
        os.kill(os.getpid(), signal.SIGTERM)
    original(trainer)


def train_whole_and_interrupted(pairs):
    for whole, interrupted in pairs:
        _train_rank(*whole)
        with Hooks() as hooks, pytest.raises(SystemExit):
            hooks.wrap(RunTrainer, "_note_step", _signal_one_rank_in_step_three)
            _train_rank(*interrupted)
        _train_rank(*interrupted)
