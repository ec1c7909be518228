"""What a run asks of Slurm: the user's `--sbatch` options, over defaults that an ordinary GPU node can meet."""

import re
from collections.abc import Mapping, Sequence

from mams_patches.errors import UserError
from mams_patches.runs.settings import TrainSettings

Sbatch = Mapping[str, str | bool]
_MINUTES = 24 * 60
_CORES_A_RANK = 4
_GIGABYTES_A_RANK = {"paper": 30, "tiny": 4}  # Slurm keeps a little of a node that has 32 for each GPU.
_SECONDS_OF_WARNING = 480  # submitit takes a signal that comes over ten minutes early for a preemption.
_OURS = ("job-name", "output", "error", "nodes", "ntasks", "ntasks-per-node", "array")
_COUNTS = {"time": "minutes", "signal": "seconds", "cpus-per-task": "cores", "cpus-per-gpu": "cores"}


def parse_sbatch(given: Sequence[str]) -> dict[str, str | bool]:
    options: dict[str, str | bool] = {}
    for text in given:
        if not (match := re.fullmatch(r"(?:--)?([a-z][a-z_-]*)(?:=([^\x00-\x1f]*))?", text)):
            raise UserError(f"--sbatch takes a long option of sbatch on one line, such as partition=gpu, not {text!r}")
        name, value = match[1].replace("_", "-"), match[2]
        if name in _OURS:
            raise UserError(f"mams sets sbatch's {name} itself; leave out --sbatch {name}")
        is_dropped = name.startswith("cpus") and value == ""
        if name in _COUNTS and not is_dropped and not re.fullmatch(r"[1-9][0-9]{0,8}", value or ""):
            raise UserError(f"--sbatch {name} takes whole {_COUNTS[name]}, such as {name}=60, not {value!r}")
        options[name] = True if value is None else value
    if seconds_of_warning(options) >= (minutes := int(options.get("time", _MINUTES))) * 60:
        raise UserError(f"--sbatch signal={options['signal']} leaves none of a job's {minutes} minutes; lower it")
    return options


def seconds_of_warning(options: Sbatch) -> int:
    """How long before its time limit a job is told to save."""
    return int(options.get("signal", min(_SECONDS_OF_WARNING, int(options.get("time", _MINUTES)) * 60 // 2)))


def workers_that_fit(settings: TrainSettings, options: Sbatch) -> int:
    """At most the recipe's. A rank keeps one of its cores for itself."""
    cores = int(options.get("cpus-per-gpu") or _CORES_A_RANK)
    if total := options.get("cpus-per-task"):
        cores = int(total) // settings.nproc
    return min(settings.workers, max(cores - 1, 0))


def requests(settings: TrainSettings, size: str, options: Sbatch) -> dict[str, str | bool]:
    """sbatch refuses two ways of asking for one thing, so a default gives way to any of the user's."""
    asked: dict[str, str | bool] = {"time": str(_MINUTES)}
    if not options.get("cpus-per-gpu"):
        asked["cpus-per-task"] = str(settings.nproc * (settings.workers + 1))
    if not (options.get("mem-per-cpu") or options.get("mem-per-gpu")):
        asked["mem"] = f"{settings.nproc * _GIGABYTES_A_RANK[size]}G"
    names_gpus = "gpu" in str(options.get("gres")) or any(name.startswith("gpus") for name in options)
    if size == "paper" and not names_gpus:
        asked["gpus-per-node"] = str(settings.nproc)
    if "no-requeue" not in options:
        asked["requeue"] = True  # Some clusters do not allow it unless asked.
    return {name: value for name, value in (asked | dict(options)).items() if value != "" and name != "signal"}
