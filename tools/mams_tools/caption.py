"""`mams caption`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from mams_patches.errors import UserError
from mams_patches.models.options import Loading, Routing, Wording
from mams_tools import options
from mams_tools.captions.formats import FORMATS
from mams_tools.captions.job import Job, run_job
from mams_tools.captions.out_file import format_of
from mams_tools.output import JsonFlag


def caption(
    paths: Annotated[
        list[Path], typer.Argument(metavar="[RUN] VIDEO...", help="Videos, folders, or .npy features for a run.")
    ],
    model: options.ModelOption = None,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a .jsonl, .csv, .srt or .vtt file, or go on with it.")
    ] = None,
    sidecar: Annotated[Literal["txt", "srt", "vtt"] | None, typer.Option(help="Write beside each video.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace existing captions.")] = False,
    prefix: Annotated[str | None, typer.Option(metavar="TEXT", help="Put this before each caption.")] = None,
    segments: options.SegmentsOption = None,
    start: options.StartOption = None,
    end: options.EndOption = None,
    min_length: options.MinLengthOption = None,
    max_length: options.MaxLengthOption = None,
    shard: Annotated[str | None, typer.Option(metavar="I/N", help="Take only the I-th of N shares, from 1.")] = None,
    nproc: Annotated[int, typer.Option(min=1, help="Ranks to share the videos between; one for each GPU.")] = 1,
    detail: options.DetailOption = None,
    prompt: options.PromptOption = None,
    max_tokens: options.MaxTokensOption = None,
    beams: options.BeamsOption = None,
    budget: options.BudgetOption = None,
    module: options.ModuleOption = None,
    small_share: options.ShareOption = None,
    device: options.DeviceOption = "auto",
    precision: options.PrecisionOption = "auto",
    glance: options.GlanceOption = None,
    decoder: options.DecoderOption = "fast",
    skip_bad: options.SkipBadFlag = False,
    checkout: options.CheckoutOption = None,
    assignments: options.CheckpointSetOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Caption videos, and say which module and frames were used."""
    name, given = options.model_and_videos(paths, model)
    if not given:
        raise UserError(f"{name} is a run; name the videos to caption after it")
    written = format_of(out) if out else FORMATS[sidecar or "txt"]
    if written.is_subtitles and segments is None:
        segments = "scenes"
    job = Job(
        name,
        given,
        Loading(device, precision, glance, checkout, decoder, options.parse_assignments(assignments)),
        Wording(detail, prompt, max_tokens, beams),
        Routing(module, small_share, budget),
        options.cutting_of(segments, start, end, min_length, max_length),
        out=out,
        sidecar=sidecar,
        overwrite=overwrite,
        prefix=prefix,
        shard=shard,
        nproc=nproc,
        skip_bad=skip_bad,
    )
    run_job(job, as_json)
