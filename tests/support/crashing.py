"""Trains the pickled request in argv[2], and dies as argv[1] says. Run as a script, so that it can fork freely."""

import os
import pickle
import random
import signal
import sys
import time
from dataclasses import replace
from pathlib import Path

from mams_patches.backbone import load_backbone
from mams_patches.hooks import Hooks
from mams_patches.training.run_trainer import RunTrainer
from mams_tools.train.training import train


def kill_after_step(request, step):
    def after_update(original, trainer, *rest):
        original(trainer, *rest)
        if trainer.update == step:
            os.kill(os.getpid(), signal.SIGKILL)

    Hooks().wrap(RunTrainer, "_after_update", after_update)
    train(request)


def start(request):
    if (child := os.fork()) == 0:
        train(request)
        os._exit(0)
    return child


def kill_at_random(request, kills):
    """Every other kill waits for a save to begin. Prints how many left one half written."""
    load_backbone(request.backbone)
    began = time.monotonic()
    os.waitpid(
        start(replace(request, out=request.out.with_name("timing"), settings={**request.settings, "steps": 1})), 0
    )
    one_step, chance, during_saves = time.monotonic() - began, random.Random(0), 0

    def partial_saves():
        return {(path.name, path.stat().st_mtime_ns) for path in request.out.glob("checkpoints/partial-[0-9]*")}

    def new_save_began(before):
        try:
            return bool(partial_saves() - before)
        except FileNotFoundError:
            return False

    for kill in range(kills):
        before, child = partial_saves(), start(request)
        deadline = time.monotonic() + 120
        while kill % 2 and not new_save_began(before) and time.monotonic() < deadline:
            time.sleep(0.001)
        time.sleep(chance.uniform(0, 0.01 if kill % 2 else 1.2 * one_step))
        os.kill(child, signal.SIGKILL)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status == -signal.SIGKILL, f"the run ended by itself with status {status}"
        during_saves += new_save_began(before)
    print(during_saves)


if __name__ == "__main__":
    globals()[sys.argv[1]](pickle.loads(Path(sys.argv[2]).read_bytes()), int(sys.argv[3]))
