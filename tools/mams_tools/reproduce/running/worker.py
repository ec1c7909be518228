"""Doing what is left of one job, in a process that is there for nothing else."""

import gc
import shlex
import signal
import sys
import traceback
from dataclasses import replace
from itertools import groupby

import torch

from mams_patches.errors import UserError, exit_status, one_line
from mams_patches.files import write_json, write_json_lines, write_text
from mams_patches.models.options import Loading
from mams_patches.runs.folder import open_run
from mams_patches.runs.layout import is_run
from mams_patches.sources import RunSource
from mams_tools.output import configure_logging
from mams_tools.reproduce.fingerprints import fingerprint_files
from mams_tools.reproduce.inputs import require_unchanged
from mams_tools.reproduce.jobs import Job, harmless_settings, named_routing
from mams_tools.reproduce.timing import time_run
from mams_tools.runs.evaluation import predict_clips, split_clips
from mams_tools.runs.training import train


def work(job: Job, with_timing: bool) -> None:
    """A failure leaves its cause in the job's failure file, and exits with 1."""
    configure_logging()
    try:
        _work(job, with_timing)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except Exception as error:
        if exit_status(error) is None:
            traceback.print_exc()
        cause = " ".join((one_line(error) if exit_status(error) else f"{type(error).__name__}: {error}").splitlines())
        print(f"mams: {cause}", file=sys.stderr)
        write_text(job.failure_file, cause.encode(errors="replace").decode())
        sys.exit(1)


def _work(job: Job, with_timing: bool) -> None:
    if not job.is_trained():
        require_unchanged(job.source, job.plan.backbone, ["train", "val"])
        if job.weights.path is not None and fingerprint_files([job.weights.path]) != job.weights.fingerprint:
            raise UserError(f"{job.weights.path} changed after the command began; give it again")
        if is_run(job.folder):
            _update_record(job)
        print(shlex.join(job.command), file=sys.stderr)
        print("Trained {steps} steps. Checkpoint: {checkpoint}".format_map(train(job.request)), file=sys.stderr)
        gc.collect()
        torch.cuda.empty_cache()
    run, settings = open_run(job.folder), job.plan.settings
    model = RunSource(run, Loading(checkout=job.checkout))
    for split, wanted in groupby(job.missing_captions(), key=lambda each: each[0]):
        modules = [module for _, module in wanted]
        routings = list(map(named_routing, modules))
        require_unchanged(job.source, job.plan.backbone, [split])
        clips, _ = split_clips(model, split, job.source.manifest, settings.skip_bad)
        results = predict_clips(model, clips, routings, nproc=settings.nproc)
        for module, predictions in zip(modules, results, strict=True):
            write_json_lines(job.predictions_file(split, module), predictions)
    if with_timing and job.lacks_timing():
        require_unchanged(job.source, job.plan.backbone, [job.source.split])
        clips, _ = split_clips(model, job.source.split, job.source.manifest, settings.skip_bad)
        write_json(job.timing_file, time_run(run, clips, job.checkout))


def _update_record(job: Job) -> None:
    """Since the run began, its starting weights may have moved, and settings that change no weight may have changed."""
    run, settings, weights = open_run(job.folder), job.plan.settings, job.weights.path
    changed = run.settings | settings.model_dump(include=harmless_settings(settings))
    with run.locked():
        replace(run, settings=changed, weights=None if weights is None else str(weights.resolve())).save()
