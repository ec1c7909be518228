"""What goes with the table on frame counts: its plot, and the videos on which fewer frames do better."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from matplotlib.figure import Figure

from mams_patches.data.manifest import Clip, read_manifest
from mams_patches.data.video import read_frames
from mams_patches.errors import UserError
from mams_tools.evaluate.evaluation import captions_of
from mams_tools.explain.pictures import GREY, SMALL, thumbnail
from mams_tools.options import METRIC_TITLES
from mams_tools.reproduce.catalog import Table
from mams_tools.reproduce.options import Options
from mams_tools.reproduce.report.cells import Result
from mams_tools.reproduce.report.sections import REHEARSAL, Section, data_label, titled

_PLOTTED = ("bleu4", "cider")
_SHOWN, _THUMBNAILS, _SIDE = 8, 8, 96
_TIE = 1e-6


@dataclass(frozen=True)
class Contest:
    """One video's CIDEr with fewer frames and with more, as means over the seeds; and the first seed's captions."""

    clip: Clip
    fewer: float
    more: float
    fewer_caption: str
    more_caption: str


def frames_plot(results: Sequence[Result], options: Options) -> Figure:
    datasets = list(dict.fromkeys(map(data_label, results)))
    figure = Figure(figsize=(7.5, 4.6), layout="constrained")
    grid = figure.subplots(len(_PLOTTED), len(datasets), squeeze=False, sharex=True)
    for column, dataset in enumerate(datasets):
        rows = {result.experiment.plan.settings.frames: result for result in results if data_label(result) == dataset}
        for axes, metric in zip(grid[:, column], _PLOTTED, strict=True):
            cells = {frames: result.cell(metric) for frames, result in rows.items()}
            if ours := [(frames, cell.ours, cell.sd or 0) for frames, cell in cells.items() if cell.ours is not None]:
                axes.errorbar(*zip(*ours, strict=True), marker="o", color=SMALL, label="ours")
            if paper := [(frames, cell.paper) for frames, cell in cells.items() if cell.paper is not None]:
                axes.plot(*zip(*paper, strict=True), "s--", color=GREY, label="the paper's")
                axes.legend(frameon=False)
            axes.set_xscale("log", base=2)
            axes.set_xticks(list(rows), list(map(str, rows)))
            axes.set_ylabel(METRIC_TITLES[metric])
            axes.spines[["top", "right"]].set_visible(False)
        grid[0, column].set_title(dataset)
        grid[-1, column].set_xlabel("frames")
    if options.is_rehearsal:
        figure.suptitle(REHEARSAL)
    return figure


def fewer_frames_section(table: Table, results: Sequence[Result], options: Options) -> tuple[Section, list[Contest]]:
    """The section shows the widest wins of the fewer frames. The list has all of them."""
    assert table.figure is not None
    rows = {each.experiment.variant: each for each in results if each.experiment.data.dataset == table.figure.dataset}
    pair = rows[table.figure.variant], rows[table.baseline]
    fewer, more = (f"{result.experiment.plan.settings.frames} frames" for result in pair)
    contests = _contests(*pair)
    wins = sorted((each for each in contests if each.fewer > each.more + _TIE), key=lambda each: each.more - each.fewer)
    losses = sum(each.more > each.fewer + _TIE for each in contests)
    groups = [
        [
            [each.clip.id, fewer, each.fewer_caption, f"{each.fewer:.1f}"],
            ["", more, each.more_caption, f"{each.more:.1f}"],
            ["", "a reference", each.clip.captions[0], ""],
        ]
        for each in wins[:_SHOWN]
    ]
    notes = [
        f"Of {len(contests):,} videos, {fewer} score higher on {len(wins):,}, and {more} on {losses:,}."
        + f" The {_SHOWN} widest wins are shown." * (len(wins) > _SHOWN),
        "CIDEr is the video's own, averaged over the seeds; the captions are the first seed's. Two trainings with "
        "equal frames would also differ on some videos, so a win alone does not show that frames were the cause.",
    ]
    title = titled(f"Figure {table.figure.number}. Where {fewer} beat {more}, on {data_label(pair[0])}", options)
    strips = [_strip(each.clip) for each in wins[:_SHOWN]]
    header = ["Video", "", "Caption", "CIDEr"]
    return Section(
        title, header, groups, 3, notes if contests else ["Its two rows have not been run."], None, strips
    ), wins


def _contests(fewer: Result, more: Result) -> list[Contest]:
    outcomes = fewer.outcome, more.outcome
    if not (seeds := sorted(fewer.outcome.scores.keys() & more.outcome.scores.keys())):
        return []
    ciders = [[outcome.scores[seed].cider_by_id for seed in seeds] for outcome in outcomes]
    captions = [captions_of(outcome.predictions[seeds[0]]) for outcome in outcomes]
    return [
        Contest(
            clip,
            fmean(by_id[clip.id] for by_id in ciders[0]),
            fmean(by_id[clip.id] for by_id in ciders[1]),
            captions[0][clip.id],
            captions[1][clip.id],
        )
        for clip in read_manifest(fewer.experiment.data.manifest)
        if all(clip.id in by_id for side in ciders for by_id in side)
    ]


def _strip(clip: Clip) -> list[str]:
    """Empty where the video cannot be read, which should not cost the report."""
    assert clip.video is not None
    with contextlib.suppress(UserError):
        frames = read_frames(clip.video, _THUMBNAILS, size=_SIDE, start=clip.start, end=clip.end)
        return [thumbnail(pixels) for pixels in frames.pixels]
    return []
