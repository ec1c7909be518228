"""A table as lines of plain text, which each format then escapes in its own way."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from mams_patches.scoring import METRICS
from mams_tools.reproduce.catalog import catalog
from mams_tools.reproduce.options import Options
from mams_tools.reproduce.report.cells import TIMES, Cell, Result
from mams_tools.reproduce.report.notes import table_notes
from mams_tools.reproduce.timing import DECODERS

REHEARSAL = "Rehearsal at tiny size: not comparable with the paper"
METRIC_NAMES = {"bleu4": "BLEU-4", "meteor": "METEOR", "rouge_l": "ROUGE-L", "cider": "CIDEr"}
_TIME_NAMES = ("One video, small", "One video, large", "Videos, small", "Videos, large", "All videos")
Line = list[str]


@dataclass
class Section:
    title: str
    header: Line
    groups: list[list[Line]]
    """The lines of each model or video."""
    text_columns: int
    """How many come before the numbers."""
    notes: list[str]
    plot: str | None = None
    """The stem of its image files."""
    strips: list[list[str]] = field(default_factory=list)
    """Thumbnails for the first groups, as data URLs."""


def titled(title: str, options: Options) -> str:
    return f"{title} ({REHEARSAL})" if options.is_rehearsal else title


def data_label(result: Result) -> str:
    source = result.experiment.source
    name = catalog().datasets[source.dataset].label
    kinds = {"generated": source.is_generated, "other data": source.is_other_data, "partial data": source.shortfalls}
    return next((f"{name} ({kind})" for kind, holds in kinds.items() if holds), name)


def table_section(number: int, results: Sequence[Result], options: Options) -> Section:
    table = catalog().tables[number]
    names = {"timing": _TIME_NAMES, "frames": (*METRIC_NAMES.values(),)}
    header = ["Data", "Model", "", *names.get(table.kind, (*METRIC_NAMES.values(), "Small, %"))]
    header += ["Frames encoded"] * any(result.experiment.plan.method == "mams-glance" for result in results)
    groups = []
    for result in results:
        lines = (_timing_lines if table.kind == "timing" else _score_lines)(result, options.seeds)
        group = [["", "", *line, *[""] * len(header)][: len(header)] for line in lines]
        group[0][:2] = data_label(result), result.experiment.label
        groups.append(group)
    title = titled(f"Table {number}. {table.title}", options)
    return Section(title, header, groups, 3, table_notes(table, results, options))


def _score_lines(result: Result, seeds: int) -> Iterator[Line]:
    cells, share = [result.cell(metric) for metric in METRICS], result.cell("small_share")
    if result.experiment.paper:
        yield ["paper", *(_number(cell.paper, ".1f") for cell in cells)]
    routing = _ours(share, ".0f", scale=100), _ours(result.cell("encoded_frames"), ".1f")
    yield [_whose(cells[0], seeds), *(_ours(cell, ".1f") for cell in cells), *routing]
    if result.baseline is not None:
        yield ["gain", *map(_gain, cells)]


def _timing_lines(result: Result, seeds: int) -> Iterator[Line]:
    if result.experiment.paper:
        yield ["paper", *(_number(result.cell(measure, DECODERS[0]).paper, "g") for measure in TIMES)]
    for decoder, name in zip(DECODERS, ("upstream's decoder", "fast decoder"), strict=True):
        cells = [result.cell(measure, decoder) for measure in TIMES]
        yield [f"{_whose(cells[-1], seeds)}, {name}", *map(_time, cells)]


def _whose(cell: Cell, seeds: int) -> str:
    finished = len(cell.by_seed or ())
    return f"ours, {finished} of {seeds} seeds" if 0 < finished < seeds else "ours"


def _number(value: float | None, form: str) -> str:
    return "" if value is None else format(value, form)


def _ours(cell: Cell, form: str, scale: float = 1) -> str:
    return " ± ".join(format(value * scale, form) for value in (cell.ours, cell.sd) if value is not None)


def _gain(cell: Cell) -> str:
    if cell.gain is None:
        return ""
    spread = "" if cell.gain_sd is None else f" ± {cell.gain_sd:.1f}"
    return f"{cell.gain:+z.1f}{spread} [{cell.gain_low:+z.1f}, {cell.gain_high:+z.1f}]"


def _time(cell: Cell) -> str:
    if cell.ours is None or "time" not in cell.measure:
        return _ours(cell, ".0f")
    text = f"{_ours(cell, '.2f')} s" if cell.measure == "total_time" else f"{_ours(cell, '.1f', scale=1000)} ms"
    return text if cell.change is None else f"{text} ({cell.change:+z.0%})"
