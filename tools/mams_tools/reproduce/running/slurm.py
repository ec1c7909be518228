"""Submitting jobs to Slurm through submitit, one for each run."""

import getpass
import logging
import re
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from mams_patches.errors import UserError
from mams_tools.reproduce.fingerprints import fingerprint
from mams_tools.reproduce.jobs import Job
from mams_tools.reproduce.running.processes import SECONDS_TO_SAVE, JobProcess, stop_all

log = logging.getLogger(__name__)
_MINUTES = 24 * 60
_MOST_TIMEOUTS = 30
_OURS = ("job-name", "output", "error", "nodes", "ntasks", "ntasks-per-node", "array", "signal")


class _Task:
    """What a Slurm job runs. Before a timeout or preemption, submitit calls `checkpoint` and requeues its result."""

    def __init__(self) -> None:
        self.running: list[JobProcess] = []

    def __call__(self, job: Job) -> None:
        self.running.append(JobProcess(job, with_timing=True))
        if not self.running[0].finish():
            sys.exit(f"mams: {job.failure()}; see {job.log}")

    def checkpoint(self, job: Job) -> Any:
        from submitit.helpers import DelayedSubmission

        stop_all(self.running)
        return DelayedSubmission(_Task(), job)


def parse_sbatch(given: Sequence[str]) -> dict[str, str | bool]:
    options: dict[str, str | bool] = {}
    for text in given:
        if not (match := re.fullmatch(r"(?:--)?([a-z][a-z_-]*)(?:=([^\x00-\x1f]*))?", text)):
            raise UserError(f"--sbatch takes a long option of sbatch on one line, such as partition=gpu, not {text!r}")
        name, value = match[1].replace("_", "-"), match[2]
        if name in _OURS:
            raise UserError(f"mams sets sbatch's {name} itself; leave out --sbatch {name}")
        if name == "time" and not re.fullmatch(r"[1-9][0-9]*", value or ""):
            raise UserError(f"--sbatch time takes whole minutes, such as time={_MINUTES}, not {value!r}")
        options[name] = True if value is None else value
    return options


def submit(jobs: Sequence[Job], at_once: int, options: Mapping[str, str | bool]) -> dict[Job, str]:
    """The Slurm id of each job that is not done. One that is still queued or running is not submitted again."""
    from submitit.core.utils import FailedJobError

    todo = [job for job in jobs if not job.is_done()]
    queued = _queue() if todo else {}
    ids = {job: queued[_slurm_name(job)] for job in todo if _slurm_name(job) in queued}
    for job in [job for job in todo if job not in ids]:
        # Each waits for the one `at_once` places before it, however that one ends.
        waits = [f"afterany:{list(ids.values())[-at_once]}"] if len(ids) >= at_once else []
        dependency = ",".join(filter(None, [str(options.get("dependency", "")), *waits]))
        try:
            ids[job] = _submit(job, {**options, "dependency": dependency})
        except FailedJobError as error:
            sent = f"; {len(ids)} runs are in the queue, and stay there" if ids else ""
            raise UserError(f"sbatch refused {job.name}: {error}{sent}") from None
    return ids


def _submit(job: Job, options: Mapping[str, str | bool]) -> str:
    import submitit

    settings = job.plan.settings
    asked: dict[str, Any] = {"time": _MINUTES, "cpus-per-task": settings.nproc * (settings.workers + 1)}
    names_gpus = "gpu" in str(options.get("gres")) or any(name.startswith("gpus") for name in options)
    if job.plan.size == "paper" and not names_gpus:
        asked["gpus-per-node"] = settings.nproc
    asked = {name.replace("-", "_"): value for name, value in (asked | dict(options)).items() if value != ""}
    executor = submitit.SlurmExecutor(job.out / "slurm", max_num_timeout=_MOST_TIMEOUTS)
    executor.update_parameters(
        job_name=_slurm_name(job),
        time=(minutes := int(asked.pop("time"))),
        signal_delay_s=min(SECONDS_TO_SAVE + 60, minutes * 60 // 4),
        ntasks_per_node=1,  # `mams train` starts the ranks.
        stderr_to_stdout=True,
        # Since Slurm 22.05, srun does not inherit this from sbatch.
        srun_args=[f"--cpus-per-task={asked['cpus_per_task']}"] if "cpus_per_task" in asked else [],
        additional_parameters=asked,
    )
    if (failure := job.failure()) is not None:
        log.warning("%s failed, and is submitted again: %s", job.name, failure)
    return str(executor.submit(_Task(), job).job_id)


def _slurm_name(job: Job) -> str:
    """The same run can be wanted in two folders."""
    return f"{job.name}@{fingerprint(str(job.out))[:6]}"


def _queue() -> dict[str, str]:
    """Job ids by name. submitit would ask sacct, which a cluster without accounting cannot answer."""
    command = ["squeue", "--noheader", "--format=%i %j", f"--user={getpass.getuser()}"]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        raise UserError(f"squeue failed, so nothing was submitted: {done.stderr.strip()}")
    return {name: number for number, _, name in (line.strip().partition(" ") for line in done.stdout.splitlines())}
