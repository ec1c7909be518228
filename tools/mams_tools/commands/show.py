"""`mams demo` and `mams explain`."""

import contextlib
import logging
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from mams.inputs import file_clips
from mams_patches.data.manifest import Clip
from mams_patches.errors import UserError
from mams_patches.models.options import Loading
from mams_tools.captions import options as cuts
from mams_tools.commands import options
from mams_tools.output import JsonFlag, emit

if TYPE_CHECKING:
    from mams_patches.models.source import Source

log = logging.getLogger(__name__)


def demo(
    out: Annotated[Path | None, typer.Option(help="Default: runs/demo-SEED.")] = None,
    seed: Annotated[int, typer.Option(min=0, max=2**31 - 1)] = 0,
    as_json: JsonFlag = False,
) -> None:
    """Compare the methods on generated videos, in a few minutes on a laptop."""
    with contextlib.redirect_stdout(sys.stderr):
        from mams_tools.demo.comparison import run_demo

        result = run_demo(out or Path("runs", f"demo-{seed}"), seed)
    emit(result, _demo_table(result), as_json)


def _demo_table(result: dict[str, Any]) -> str:
    rows = [
        f"{name:<16}{row['exact']:>8.1%}{row['cider']:>8.1f}{row['small_share']:>13.0%}{row['video_tokens']:>14.1f}"
        for name, row in result["methods"].items()
    ]
    return "\n".join(
        [
            f"The data is generated: {result['held_out_videos']} held-out videos of 12 frames, half with 1-3 events",
            "and half with 8-10. A caption names every event, and the small module reads 6 frames.",
            "",
            f"{'':<16}{'exact':>8}{'CIDEr':>8}{'small share':>13}{'video tokens':>14}",
            *rows,
            "",
            "mams-glance     chooses from thumbnails, and encodes only the frames that it reads",
            "even-frames     control: one module, on 6 evenly spaced frames",
            "random-routing  control: mams-learned's two modules, chosen at random at its share",
            "",
            f"Open {result['page']} to see the frames and modules that it chose.",
        ]
    )


def explain(
    out: Annotated[Path, typer.Option(metavar="PAGE.html", help="The page to write.")],
    paths: Annotated[
        list[Path] | None, typer.Argument(metavar="[RUN] [VIDEO...]", help="Default: the split's first videos.")
    ] = None,
    model: options.ModelOption = None,
    split: options.SplitOption = "test",
    data: options.DataOption = None,
    limit: Annotated[int, typer.Option(min=1, help="How many of the split's videos to show.")] = 12,
    segments: cuts.SegmentsOption = None,
    start: cuts.StartOption = None,
    end: cuts.EndOption = None,
    min_length: cuts.MinLengthOption = None,
    max_length: cuts.MaxLengthOption = None,
    device: options.DeviceOption = "auto",
    precision: options.PrecisionOption = "auto",
    glance: options.GlanceOption = None,
    skip_bad: options.SkipBadFlag = False,
    checkout: options.CheckoutOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Write an HTML page on the frames and modules that a model chooses."""
    # With --out before the videos, a slip would otherwise replace one of them.
    if out.suffix.lower() not in (".html", ".htm") or out.is_dir():
        raise UserError(f"--out must name an .html file, not {out}")
    name, videos = options.model_and_videos(paths, model)
    cutting = cuts.cutting_of(segments, start, end, min_length, max_length)
    if not cutting.is_whole and (data or not videos):
        raise UserError("--segments, --start and --end cut the videos that you name; name some, and leave out --data")
    with contextlib.redirect_stdout(sys.stderr):
        from mams_patches.sources import find_source
        from mams_tools.explain.page import write_page
        from mams_tools.explain.timeline import write_timelines

        source = find_source(name, Loading(device, precision, glance, checkout))
        clips = list(dict.fromkeys(file_clips(videos)))
        if cutting.is_whole:
            shown, scored = _shown_and_scored(source, clips, split, data, limit, skip_bad)
            write_page(source, out, shown, scored)
        else:
            shown, scored = write_timelines(source, out, clips, cutting, skip_bad), []
    emit({"page": str(out.resolve()), "videos": len(shown), "scored_videos": len(scored)}, f"Wrote {out}", as_json)


def _shown_and_scored(
    source: "Source", clips: list[Clip], split: str, data: Path | None, limit: int, skip_bad: bool
) -> tuple[list[Clip], list[Clip]]:
    from mams_patches.sources import RunSource
    from mams_tools.runs.evaluation import split_clips

    given = source.readable(clips, skip_bad)
    is_run = isinstance(source, RunSource)
    scored: list[Clip] = []
    if not (is_run or given or data):
        raise UserError("name the videos to explain, or a manifest with --data")
    try:
        if is_run or data:
            scored, _ = split_clips(source, split, data, skip_bad)
    except UserError as error:
        if not given or data is not None:
            raise
        log.warning("warning: the page has no plots, because %s", error)
    if not is_run:
        scored = scored[:limit]  # Three captions of every clip of a split would take hours.
    return given or scored[:limit], scored
