"""One `mams caption`, from its paths to its exit status."""

import contextlib
import logging
import os
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tqdm.contrib.logging import logging_redirect_tqdm

from mams.inputs import file_clips
from mams.results import Made, Skipped
from mams_patches.data.fields import some_of
from mams_patches.data.manifest import Clip
from mams_patches.data.segments import Cutting
from mams_patches.data.video.finding import SIDECAR_SUFFIXES, PassedOver
from mams_patches.errors import UserError, memory_cure
from mams_patches.models.options import Loading, Routing, Wording
from mams_tools.captions.destination import Destination, Progress, path_of, real_name
from mams_tools.captions.formats import row_of
from mams_tools.captions.out_file import OutFile
from mams_tools.captions.report import Report
from mams_tools.captions.sidecars import Sidecars, check_unshared

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Job:
    model: str | None
    paths: Sequence[Path]
    loading: Loading
    wording: Wording
    routing: Routing
    cutting: Cutting
    out: Path | None = None
    sidecar: str | None = None
    overwrite: bool = False
    prefix: str | None = None
    shard: str | None = None
    nproc: int = 1
    skip_bad: bool = False

    def __post_init__(self) -> None:
        if self.out and self.sidecar:
            raise UserError("--out and --sidecar both say where the captions go; give only one")
        if self.overwrite and not (self.out or self.sidecar):
            raise UserError("--overwrite replaces what --out or --sidecar wrote; give one of them, or leave it out")
        if self.nproc > 1 and ":" in self.loading.device:
            raise UserError("with --nproc each rank takes its own GPU; choose them with CUDA_VISIBLE_DEVICES")


def run_job(job: Job, as_json: bool) -> None:
    passed, stdout = PassedOver(), sys.stdout
    # All that can be refused without the model comes first, since that may take minutes to download.
    videos = _videos(job, passed)
    with contextlib.ExitStack() as cleanup:
        destination: Destination | None = None
        if job.out:
            destination = OutFile(job.out, videos, job.overwrite, cleanup)
        elif job.sidecar:
            destination = Sidecars(job.sidecar, videos, job.overwrite)
        cleanup.enter_context(contextlib.redirect_stdout(sys.stderr))
        cleanup.enter_context(logging_redirect_tqdm())
        report = Report(stdout, as_json, job.model is not None and Path(job.model, "run.json").is_file(), passed)
        cleanup.push(lambda kind, *_: report.close(finished=kind is None))
        _caption(job, videos, destination, report)
    bad = [each.name for each in report.skipped]
    if bad and len(bad) == len(videos) and not report.made:
        raise UserError(f"none of the videos can be read: {some_of(bad)}")
    if destination and not job.skip_bad and (left := [*bad, *passed.unreadable]):
        raise UserError(f"could not read {some_of(left)}; the rest is captioned, and the same command tries again")


def _videos(job: Job, passed: PassedOver) -> list[Clip]:
    """This shard's, each once."""
    unique: dict[str, Clip] = {}
    for clip in _found(job, passed):
        unique.setdefault(real_name(path_of(clip)) if job.out or job.sidecar else clip.id, clip)
    videos = list(unique.values())
    if job.sidecar:
        check_unshared(videos, job.sidecar)
    shard = re.fullmatch(r"(\d{1,9})/(\d{1,9})", "1/1" if job.shard is None else job.shard)
    if not shard or not 1 <= int(shard[1]) <= int(shard[2]):
        raise UserError(f"--shard takes I/N with I from 1 to N, such as 1/4, not {job.shard!r}")
    return videos[int(shard[1]) - 1 :: int(shard[2])]


def _found(job: Job, passed: PassedOver) -> list[Clip]:
    """A shell's `clips/*` may name the job's own captions, and folders that hold no video."""
    paths, clips = job.paths, []
    if job.out or job.sidecar:
        own = job.out and real_name(job.out)
        paths = [path for path in paths if path.suffix not in SIDECAR_SUFFIXES and real_name(path) != own] or paths
    for number, path in enumerate(paths, 1):
        try:
            clips += file_clips([path], passed)
        except UserError as error:
            is_only_hope = number == len(paths) and not clips
            if is_only_hope or not (job.out or job.sidecar or job.skip_bad) or not os.path.lexists(path):
                raise
            if path not in passed.unreadable:
                log.warning("warning: %s", passed.unreadable.setdefault(path, str(error)))
    return clips


def _caption(job: Job, videos: list[Clip], destination: Destination | None, report: Report) -> None:
    from mams.streaming import Task  # These import torch, which takes seconds.
    from mams_patches.launch import check_rank_count
    from mams_patches.sources import find_source
    from mams_tools.captions.identity import settings_of
    from mams_tools.captions.sharing import caption_on_ranks

    if job.nproc > 1:
        check_rank_count(job.nproc)
    source = find_source(job.model and os.path.expanduser(job.model), job.loading)  # noqa: PTH111
    source.routed(job.routing)
    task = Task(videos, job.wording, job.routing, job.cutting, skip_bad=True)
    held = destination.resume(settings_of(source, task, job.prefix)) if destination else Progress()
    left = [clip for clip in videos if clip.id not in held.done]
    # A budget holds over the finished videos too, so that the rest are routed as in an unbroken run.
    budgeted = [clip for clip in videos if clip.id not in held.foreign]

    def take(result: Made | Skipped) -> None:
        if isinstance(result, Made):
            row = row_of(result, job.prefix)
            if destination:
                destination.write(row, result)
            report.add(row, result)
        elif destination or job.skip_bad:
            report.skip(result)
        else:
            raise UserError(result.reason + " With --skip-bad or --out, the rest are captioned." * (len(videos) > 1))

    report.start(len(videos), len(held.done))
    task = replace(task, videos=left, reached=held.reached, budgeted=budgeted)
    with memory_cure("lower --beams or --max-tokens, or give a narrower --precision"):
        caption_on_ranks(max(1, min(job.nproc, len(left))), source, task, take)
