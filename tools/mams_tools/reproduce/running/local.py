"""Running jobs on this machine, a few at a time. One that fails stops no other."""

import logging
import os
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack

import torch

from mams_tools.reproduce.jobs import Job
from mams_tools.reproduce.running.processes import JobProcess, stop_all
from mams_tools.runs.launch import on_stop_signals

log = logging.getLogger(__name__)
_MOST_AT_ONCE = 8  # Each process needs up to a gigabyte, however tiny its model.


def default_at_once(size: str) -> int:
    """A tiny model gains little from a second thread, so each core gets a run. Runs never share GPUs by default."""
    return min(torch.get_num_threads(), _MOST_AT_ONCE) if size == "tiny" and not torch.cuda.is_available() else 1


def run_locally(jobs: Sequence[Job], at_once: int) -> None:
    failed = _run_all([job for job in jobs if job.missing_captions()], at_once, with_timing=False)
    # Last, and alone, so that nothing else of ours is on the machine.
    _run_all([job for job in jobs if job.lacks_timing() and job not in failed], 1, with_timing=True)


def gpus_of_lanes(lanes: int, ranks: int) -> list[str | None]:
    """A CUDA_VISIBLE_DEVICES for each lane, where there are enough GPUs to give each its own."""
    count = torch.cuda.device_count()
    if lanes == 1 or count < lanes * ranks:
        return [None] * lanes
    names = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count)))).split(",")
    return [",".join(names[lane * ranks : (lane + 1) * ranks]) for lane in range(lanes)]


def _run_all(jobs: Sequence[Job], at_once: int, *, with_timing: bool) -> list[Job]:
    """Returns those that failed."""
    waiting, failed = list(enumerate(jobs, 1)), []
    gpus = gpus_of_lanes(at_once, max((job.plan.settings.nproc for job in jobs), default=1))
    lanes: dict[int, JobProcess] = {}
    with ExitStack() as cleanup:
        cleanup.callback(lambda: stop_all(list(lanes.values())))
        cleanup.enter_context(on_stop_signals(_exit_on_signal))
        while waiting or lanes:
            for lane in [lane for lane in range(at_once) if lane not in lanes][: len(waiting)]:
                place, job = waiting.pop(0)
                verb = "timing" if with_timing else "captioning with" if job.is_trained() else "training"
                log.info("[%d/%d] %s %s", place, len(jobs), verb, job.name)
                lanes[lane] = JobProcess(job, at_once, gpus[lane], with_timing=with_timing)
            time.sleep(0.1)
            for lane in [lane for lane, each in lanes.items() if not each.process.is_alive()]:
                if not (ended := lanes.pop(lane)).finish():
                    log.warning("%s failed, and the rest go on: %s", ended.job.name, ended.job.failure())
                    failed.append(ended.job)
    return failed


def _exit_on_signal(number: int) -> None:
    log.warning("stopping once the runs have saved; the same command goes on from there")
    sys.exit(128 + number)
