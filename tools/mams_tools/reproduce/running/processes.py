"""A job in a child process, so that even a crash or a kill leaves its cause behind."""

import multiprocessing
import os
import signal
import time
from collections.abc import Sequence

import torch

from mams_patches.files import write_text
from mams_patches.hooks import Hooks
from mams_tools.reproduce.jobs import Job
from mams_tools.reproduce.running.worker import work
from mams_tools.runs.launch import settle_child

_SECONDS_TO_SAVE = 240


class JobProcess:
    def __init__(self, job: Job, at_once: int = 1, gpus: str | None = None, *, with_timing: bool) -> None:
        """It starts now, as one of `at_once` that share the cores."""
        # A tiny model gains little from more threads, and times compare only at equal threads.
        threads = 1 if job.plan.size == "tiny" else max(1, torch.get_num_threads() // at_once)
        self.job = job
        self.process = multiprocessing.get_context("spawn").Process(target=_main, args=(job, threads, with_timing))
        job.failure_file.unlink(missing_ok=True)
        with Hooks() as hooks:
            if gpus is not None:
                hooks.set(os.environ, "CUDA_VISIBLE_DEVICES", gpus)
            self.process.start()

    def finish(self) -> bool:
        """Wait for it, and say whether it succeeded."""
        while (status := self.process.exitcode) is None:
            time.sleep(0.1)
        if status and not self.job.failure_file.is_file():
            number = -status if status < 0 else status - 128
            is_signal = number in signal.valid_signals()
            cause = (
                f"it was ended by signal {number} ({signal.strsignal(number)})"
                if is_signal
                else f"exit status {status}"
            )
            write_text(self.job.failure_file, cause)
        return status == 0


def stop_all(running: Sequence[JobProcess], seconds: float = _SECONDS_TO_SAVE) -> None:
    """On SIGTERM, training finishes its update and saves."""
    deadline = time.monotonic() + seconds
    try:
        for each in running:
            each.process.terminate()
        while time.monotonic() < deadline and any(each.process.is_alive() for each in running):
            time.sleep(0.1)
    finally:
        for each in running:
            each.process.kill()


def _main(job: Job, threads: int, with_timing: bool) -> None:
    # Slurm sends its warning of a timeout to every process of a job. The parent answers it.
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    job.log.parent.mkdir(exist_ok=True)
    with job.log.open("ab") as file:
        settle_child(threads, file.fileno())
    work(job, with_timing)
