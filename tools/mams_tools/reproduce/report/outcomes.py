"""What the finished runs of each experiment came to."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean

from mams_patches.backbone import describe_backbone
from mams_patches.data.manifest import read_manifest
from mams_patches.data.text_files import TextFile
from mams_patches.models.captioning import Prediction
from mams_tools.reproduce.jobs import Job, routing_name
from mams_tools.reproduce.report.scores import Scored, score_all, upstream_references
from mams_tools.reproduce.study import Experiment, Study
from mams_tools.runs.data import split_of


@dataclass
class Outcome:
    """Its dictionaries are by seed, and hold only the seeds that have finished."""

    jobs: Sequence[Job]
    """At the chosen rate."""
    val_ciders: dict[float, float]
    """By learning rate, where there was a sweep."""
    predictions: dict[int, list[Prediction]]
    scores: dict[int, Scored] = field(default_factory=dict)


def collect(study: Study) -> dict[Experiment, Outcome]:
    """Experiments that share references are scored together, because Java takes seconds to start."""
    groups: dict[tuple[str, str], list[Experiment]] = {}
    for experiment in (each for table in study.tables.values() for each in table):
        groups.setdefault((experiment.backbone, experiment.source.dataset), []).append(experiment)
    outcomes: dict[Experiment, Outcome] = {}
    for experiments in groups.values():
        swept = [job for each in experiments if len(each.jobs) > 1 for job in each.all_jobs]
        on_val = {job: rows for job in swept if (rows := _read(job, "val")) is not None}
        val_scores = dict(zip(on_val, _score(experiments[0], "val", list(on_val.values())), strict=True))
        found = [_outcome(experiment, val_scores) for experiment in experiments]
        systems = [rows for outcome in found for rows in outcome.predictions.values()]
        scores = iter(_score(experiments[0], experiments[0].source.split, systems))
        for outcome in found:
            outcome.scores = {seed: next(scores) for seed in outcome.predictions}
        outcomes |= zip(experiments, found, strict=True)
    return outcomes


def routed_at_random(
    routed: Sequence[Prediction], by_module: dict[str, list[Prediction]], seed: int
) -> list[Prediction]:
    """Each module gets as many videos as the router gave it, but which ones is left to chance."""
    modules = [row["module"] for row in routed]
    random.Random(seed).shuffle(modules)
    return [by_module[module][place] for place, module in enumerate(modules)]


def _outcome(experiment: Experiment, val_scores: dict[Job, Scored]) -> Outcome:
    """A rate competes once all its seeds have finished, and by `val` alone."""
    rates = experiment.jobs if len(experiment.jobs) > 1 else {}
    val_ciders = {
        rate: fmean(val_scores[job].values["cider"] for job in jobs)
        for rate, jobs in rates.items()
        if all(job in val_scores for job in jobs)
    }
    jobs = experiment.jobs[max(val_ciders, key=val_ciders.__getitem__, default=next(iter(experiment.jobs)))]
    predictions = {job.plan.seed: rows for job in jobs if (rows := _reported(experiment, job)) is not None}
    return Outcome(jobs, val_ciders, predictions)


def _reported(experiment: Experiment, job: Job) -> list[Prediction] | None:
    routed = _read(job, job.source.split, routing_name(experiment.share))
    if routed is None or job.plan.mams is None or not experiment.declared.routes_at_random:
        return routed
    modules = job.plan.mams.module_names
    forced = {module: rows for module in modules if (rows := _read(job, job.source.split, module)) is not None}
    return routed_at_random(routed, forced, job.plan.seed) if len(forced) == len(modules) else None


def _read(job: Job, split: str, module: str = "auto") -> list[Prediction] | None:
    file = job.predictions_file(split, module)
    return [row for _, row in TextFile.read(file).json_records()] if file.is_file() else None


def _score(like: Experiment, split: str, systems: Sequence[Sequence[Prediction]]) -> list[Scored]:
    if not systems:
        return []
    clips = split_of(read_manifest(like.source.manifest), split)
    references = upstream_references(like.backbone, like.source.dataset, clips)
    captions = [{row["id"]: row["caption"] for row in rows} for rows in systems]
    return score_all(captions, references, describe_backbone(like.backbone).tokenizer, like.all_jobs[0].out / "scores")
