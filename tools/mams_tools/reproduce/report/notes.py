"""The footnotes of a table: how our figures were made, and where the paper contradicts itself."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from mams_patches.backbone import describe_backbone
from mams_patches.scoring.scores import RESAMPLES
from mams_tools.reproduce.catalog import Table, catalog
from mams_tools.reproduce.options import Options
from mams_tools.reproduce.report.cells import Result, timings
from mams_tools.reproduce.timing import SAMPLE


def table_notes(table: Table, results: Sequence[Result], options: Options) -> list[str]:
    notes = [*(_timing_notes if table.kind == "timing" else _scoring_notes)(table, results)]
    notes += [
        f"Figures are means over {options.seeds} seeds, ± their standard deviation."
        if options.seeds > 1
        else "One seed was run, so nothing here shows how much training itself varies; --seeds adds more."
    ]
    if options.settings:
        changes = ", ".join(f"{key}={value}" for key, value in options.settings.items())
        notes.append(f"The recipes were changed: {changes}.")
    notes += [note for result in results for note in _data_notes(result, options)]
    notes += [note for result in results for note in _rate_notes(result, options)]
    backbones = {None, *(result.experiment.backbone for result in results)}
    for note in (catalog().notes[name] for name in table.notes):
        if note.backbone in backbones:
            notes.append(note.text if options.is_rehearsal else f"{note.text} {note.figures}".strip())
    for job in (job for result in results for job in result.experiment.all_jobs):
        if (failure := job.failure()) is not None:
            notes.append(f"The last attempt at {job.name} failed: {failure}")
    return list(dict.fromkeys(notes))


def _scoring_notes(table: Table, results: Sequence[Result]) -> Iterator[str]:
    against = "our own baseline" if table.kind == "scores" else f"our own row with {table.baseline}"
    yield (
        f"A gain is over {against}, seed by seed. In brackets is its 95% interval, from {RESAMPLES:,} paired "
        "resamples of the videos; the interval does not cover the choice of seeds."
    )
    for result in results:
        backbone = result.experiment.backbone
        how = "without" if describe_backbone(backbone).tokenizer == "none" else "with"
        yield f"{catalog().backbones[backbone].label} is scored {how} PTB tokenisation, as its upstream is."
        yield from (note for scored in result.outcome.scores.values() for note in scored.notes)
        if (mams := result.experiment.plan.mams) is not None and mams.router == "glance":
            yield (
                f"With {catalog().backbones[backbone].label}, mams-glance chooses among "
                f"{result.experiment.plan.settings.frames} frames, and routes at a coverage of {mams.coverage:g}. A "
                "row for a small share captions with the same run, at the threshold that gives that share on training "
                "clips. Frames encoded is the mean over the videos; rows without it encode all their frames."
            )


def _timing_notes(table: Table, results: Sequence[Result]) -> Iterator[str]:
    yield (
        f"One video is the median over up to {SAMPLE} videos, each forced through that module, from frames in memory "
        "to its caption. All videos is the whole split as it is routed, in batches, with reading the files. Neither "
        "includes starting the program, which the paper's times do. In parentheses is the change from our baseline "
        "with the same decoder and hardware."
    )
    setups = dict.fromkeys(_setup(each["hardware"]) for result in results for each in timings(result.outcome).values())
    yield from (f"Timed on {setup}." for setup in setups)
    if len(setups) > 1:
        yield "These times do not all compare. Delete the runs' metrics/timing-*.json to time them again."


def _setup(hardware: Mapping[str, Any]) -> str:
    processor = f"{hardware['threads']} of {hardware['cores']} threads of {hardware['cpu']}"
    return f"{' and '.join(filter(None, [hardware['gpu'], processor]))}, in fp32, with torch {hardware['torch']}"


def _data_notes(result: Result, options: Options) -> Iterator[str]:
    source = result.experiment.source
    dataset = catalog().datasets[source.dataset]
    if source.shortfalls and not options.is_rehearsal:
        allowed = " (--allow-partial)" if options.allow_partial else ""
        yield (
            f"{dataset.label} is partial{allowed}, so its rows do not compare with the paper's: {source.manifest} has "
            f"only {'; '.join(source.shortfalls)}."
        )
    for count in sorted({len(rows) for rows in result.outcome.predictions.values()}):
        origin = "generated videos" if source.is_generated else f"clips of {source.manifest}"
        published = f" The published {dataset.split} split has {dataset.clips:,}."
        differs = not source.is_generated and (source.is_other_data or count != dataset.clips)
        yield f"The {dataset.label} rows are scored on {source.split}: {count:,} {origin}.{published * differs}"
    if source.split == "val":
        chosen = ["checkpoint"] * (result.experiment.plan.settings.checkpoint == "best")
        chosen += ["learning rate with MAMS"] * (len(options.sweep) > 1)
        bias = f", which also chose the {' and the '.join(chosen)}. That flatters the scores" if chosen else ""
        yield f"{dataset.label} has no test captions, so its rows report val{bias}."


def _rate_notes(result: Result, options: Options) -> Iterator[str]:
    if result.experiment.plan.mams is None:
        return
    if len(options.sweep) == 1:
        yield "The paper changed the learning rate for MAMS without saying to what. Here MAMS has its baseline's."
        return
    yield "The learning rate was chosen by CIDEr on val for the rows with MAMS alone, which favours them."
    if ciders := result.outcome.val_ciders:
        tried = (
            f"{rate:g}: {f'{ciders[rate]:.1f}' if rate in ciders else 'unfinished'}" for rate in result.experiment.jobs
        )
        row = f"{result.experiment.label} on {catalog().datasets[result.experiment.source.dataset].label}"
        yield f"{row} has the rate {result.outcome.jobs[0].plan.settings.learning_rate:g} ({', '.join(tried)})."
