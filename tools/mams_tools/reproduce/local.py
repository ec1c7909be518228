"""Running jobs on this machine, a few at a time. One that fails stops no other."""

import logging
import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from typing import Any

import torch

from mams_patches.runtime.files import write_text
from mams_tools.reproduce.jobs import Job
from mams_tools.reproduce.worker import work
from mams_tools.runs.launch import STOP_SIGNALS, exit_with_parent

log = logging.getLogger(__name__)
_SECONDS_TO_SAVE = 120
_MOST_AT_ONCE = 8  # Each process needs up to a gigabyte, however tiny its model.


def default_at_once(size: str) -> int:
    """A tiny model gains little from a second thread, so each core gets a run. Runs never share GPUs by default."""
    return min(torch.get_num_threads(), _MOST_AT_ONCE) if size == "tiny" and not torch.cuda.is_available() else 1


def run_locally(jobs: Sequence[Job], at_once: int) -> None:
    threads = max(1, torch.get_num_threads() // at_once)
    for job in jobs:
        job.failure_file.unlink(missing_ok=True)
    _run_all([job for job in jobs if job.missing_captions()], at_once, threads, with_timing=False)
    # Last, and alone, so that nothing else of ours is on the machine.
    _run_all([job for job in jobs if job.lacks_timing() and job.failure() is None], 1, threads, with_timing=True)


def _run_all(jobs: Sequence[Job], at_once: int, threads: int, *, with_timing: bool) -> None:
    waiting = list(enumerate(jobs, 1))
    running: dict[BaseProcess, Job] = {}
    with ExitStack() as cleanup:
        cleanup.callback(_stop, running)
        for number in STOP_SIGNALS:
            cleanup.callback(signal.signal, number, signal.signal(number, _exit_on_signal))
        while waiting or running:
            while waiting and len(running) < at_once:
                place, job = waiting.pop(0)
                verb = "timing" if with_timing else "captioning with" if job.is_trained() else "training"
                log.info("[%d/%d] %s %s", place, len(jobs), verb, job.name)
                started = multiprocessing.get_context("spawn").Process(target=_main, args=(job, threads, with_timing))
                started.start()
                running[started] = job
            # A sentinel alone can stay open in the loader workers of a killed process.
            wait([process.sentinel for process in running], timeout=1)
            for process in [process for process in running if not process.is_alive()]:
                _note_end(running.pop(process), process.exitcode or 0)


def _note_end(job: Job, status: int) -> None:
    if status and not job.failure_file.is_file():
        cause = f"killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
        write_text(job.failure_file, cause)
    if status:
        log.warning("%s failed, and the rest go on: %s", job.name, job.failure())


def _exit_on_signal(number: int, frame: Any) -> None:
    log.warning("stopping once the runs have saved; the same command goes on from there")
    sys.exit(128 + number)


def _stop(running: dict[BaseProcess, Job]) -> None:
    """On SIGTERM, training finishes its update and saves."""
    deadline = time.monotonic() + _SECONDS_TO_SAVE
    try:
        for process in running:
            process.terminate()
        for process in running:
            process.join(max(0, deadline - time.monotonic()))
    finally:
        for process in running:
            process.kill()


def _main(job: Job, threads: int, with_timing: bool) -> None:
    exit_with_parent()
    job.log.parent.mkdir(exist_ok=True)
    with job.log.open("ab") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    # Loader workers must inherit the hooks, and a spawned process would spawn them.
    multiprocessing.set_start_method("fork", force=True)
    torch.set_num_threads(threads)
    work(job, with_timing)
