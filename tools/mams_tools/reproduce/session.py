"""One `mams reproduce`: check, train what is left, and report."""

import logging
import re
import shlex
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock

from mams_patches.errors import UserError
from mams_patches.files import read_record, write_json
from mams_tools.reproduce import generated
from mams_tools.reproduce.inputs import require_unchanged
from mams_tools.reproduce.jobs import Job
from mams_tools.reproduce.preflight import find_problems, gigabytes_needed
from mams_tools.reproduce.running import slurm
from mams_tools.reproduce.running.local import run_locally
from mams_tools.reproduce.study import Study

log = logging.getLogger(__name__)
FORMAT = 1
_RECORD = "reproduce.json"
_RUN_NAME = re.compile(r".+-seed\d+-[0-9a-f]{12}")


def plan_only(study: Study, at_once: int) -> dict[str, Any]:
    """The runs and all that is missing for them. It writes nothing into the output folder."""
    _check_folder(study.options.out)
    missing = find_problems(study.jobs, at_once, study.options)
    needed = gigabytes_needed(study.jobs, at_once)
    return _summary(study) | {"missing": missing, "gigabytes": round(needed, 1)}


def execute(study: Study, at_once: int) -> dict[Job, str]:
    """Returns the Slurm ids of the jobs that are in its queue."""
    with _claimed(study.options.out):
        for source in (job.source for job in study.jobs):
            if source.is_generated and not source.manifest.is_file():
                log.info("generating videos that stand in for %s", source.dataset)
                generated.write_dataset(source.manifest, source.dataset)
        done = sum(job.is_done() for job in study.jobs)
        log.info("%d of %d runs are done; logs are in %s", done, len(study.jobs), study.options.out / "logs")
        if (sbatch := study.options.sbatch) is not None:
            return slurm.submit(study.jobs, at_once, sbatch)
        run_locally(study.jobs, at_once)
        return {}


def check_inputs(study: Study) -> None:
    """For a report alone. Runs are found by their inputs, so a row without them would look as if it was never run."""
    options, absent = study.options, []
    for job in study.jobs:
        given = (job.source.dataset in options.data, job.plan.backbone in options.weights)
        for problem, is_given in zip((job.source.problem, job.weights.problem), given, strict=True):
            if problem is not None and is_given:
                raise UserError(problem)
            absent.append(problem)
    for problem in dict.fromkeys(filter(None, absent)):
        log.warning("warning: some rows stay empty for want of %s", problem)


def report(study: Study, queued: Mapping[Job, str]) -> tuple[dict[str, Any], str]:
    """The command's result, and the tables as Markdown."""
    # Importing matplotlib writes its list of fonts, which a dry run must not.
    from mams_tools.reproduce.report.writing import write_report

    _mark(study.options.out)
    for job in {(job.plan.backbone, job.source.dataset): job for job in study.jobs}.values():
        require_unchanged(job.source, job.plan.backbone, list(job.source.fingerprints))
    written = write_report(study)
    return _summary(study, queued) | {"tables": written.tables, "files": written.files}, written.markdown


def _summary(study: Study, queued: Mapping[Job, str] | None = None) -> dict[str, Any]:
    options = study.options
    runs = [_describe(job, (queued or {}).get(job)) for job in study.jobs]
    return {"out": options.out, "size": options.size, "rehearsal": options.is_rehearsal, "runs": runs}


def _describe(job: Job, slurm_id: str | None) -> dict[str, Any]:
    plan, words = job.plan, job.command
    return {
        "name": job.name,
        "backbone": plan.backbone,
        "dataset": job.source.dataset,
        "method": plan.method,
        "seed": plan.seed,
        "tables": sorted(job.tables),
        "command": shlex.join(words),
        "argv": words,
        "folder": job.folder,
        "status": "submitted" if slurm_id else job.status(),
        "slurm_id": slurm_id,
        "error": job.failure(),
    }


def _check_folder(out: Path) -> None:
    if (out / _RECORD).is_file():
        read_record(out / _RECORD, FORMAT)
    elif out.exists() and not (out.is_dir() and _is_empty_or_ours(out)):
        raise UserError(f"{out} exists and was not made by `mams reproduce`; choose another --out")


def _is_empty_or_ours(out: Path) -> bool:
    """The commands that a dry run prints make runs here before any record, or just runs/ if they fail early."""
    if runs := list(out.glob("runs/[!.]*")):
        return any(_RUN_NAME.fullmatch(run.name) for run in runs)
    return all(path.name == "runs" and path.is_dir() for path in out.glob("[!.]*"))


def _mark(out: Path) -> None:
    _check_folder(out)
    if not (out / _RECORD).is_file():
        write_json(out / _RECORD, {"format": FORMAT})


@contextmanager
def _claimed(out: Path) -> Iterator[None]:
    _mark(out)
    try:
        lock = filelock.FileLock(out / ".lock").acquire(timeout=1)
    except filelock.Timeout:
        raise UserError(f"another `mams reproduce` is at work in {out}; wait for it, or add --report-only") from None
    with lock:
        yield
