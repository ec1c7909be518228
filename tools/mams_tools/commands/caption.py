"""`mams caption`."""

import contextlib
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer
from tqdm import tqdm

import mams
from mams.inputs import file_clips
from mams_patches.errors import UserError
from mams_patches.models.options import Routing, Wording
from mams_tools.commands import options
from mams_tools.output import JsonFlag, emit


def caption(
    paths: Annotated[
        list[Path], typer.Argument(metavar="[RUN] VIDEO...", help="Videos, folders, or .npy features for a run.")
    ],
    model: options.ModelOption = None,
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
    as_json: JsonFlag = False,
) -> None:
    """Caption videos, and say which module and frames were used."""
    name, given = options.model_and_videos(paths, model)
    if not given:
        raise UserError(f"{name} is a run; name the videos to caption after it")
    # All that can be refused without the model, which may take minutes to download.
    videos = list(dict.fromkeys(clip.id for clip in file_clips(given)))
    chosen = asdict(Wording(detail, prompt, max_tokens, beams)) | asdict(Routing(module, small_share, budget))
    is_run, stdout, rows = name is not None and Path(name, "run.json").is_file(), sys.stdout, []
    try:
        with contextlib.redirect_stdout(sys.stderr):
            loaded = mams.load(
                name, device=device, precision=precision, glance=glance, checkout=checkout, decoder=decoder
            )
            for result in loaded.stream(videos, skip_bad=skip_bad, **chosen):
                rows.append(_row(result))
                if not as_json:
                    tqdm.write(_line(result, is_run), file=stdout)
    finally:
        if as_json and rows:  # also those that were made before a bad video or Ctrl-C
            emit({"captions": rows}, "", as_json)


def _row(result: mams.Caption) -> dict[str, Any]:
    row = asdict(result)
    if result.score is None:
        del row["score"], row["threshold"]
    return {"id": str(result.video), "caption": row.pop("text"), **row}


def _line(result: mams.Caption, is_run: bool) -> str:
    """A run's line counts frames, as scripts written for the first release expect."""
    if is_run or result.times is None:
        frames = f"frames {result.frames}"
    else:
        frames = f"frame{'s' * (len(result.times) > 1)} at {', '.join(f'{time:.1f}' for time in result.times)} s"
    return f"{result.video}: {result.text}  [{result.module} module, {frames}]"
