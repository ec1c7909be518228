"""What each experiment's finished runs came to, scored as their backbone's upstream does."""

import contextlib
import logging
import random
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from statistics import fmean

from mams_patches.backbone import describe_backbone
from mams_patches.data.manifest import read_manifest, split_of
from mams_patches.data.text_files import TextFile
from mams_patches.errors import TrainingError, UserError
from mams_patches.files import read_record, write_json
from mams_patches.models.writer import Prediction
from mams_patches.scoring.corpus import Tokenizer, build_corpus
from mams_patches.scoring.java import JavaError, java_command
from mams_patches.scoring.scores import METRICS, RESAMPLES, resampled, scored_systems
from mams_tools.reproduce.inputs import fingerprint, upstream_references
from mams_tools.reproduce.jobs import Job, routing_name
from mams_tools.reproduce.study import Experiment, Study

log = logging.getLogger(__name__)
_FORMAT = 1
Captions = Mapping[str, str]


@dataclass(frozen=True)
class Scored:
    """A metric that could not be computed is in neither `values` nor `resamples`, and `notes` says why."""

    values: dict[str, float]
    resamples: dict[str, list[float]]
    cider_by_id: dict[str, float]
    notes: list[str]
    tokenizer: str | None = None
    """The one that ran, where the file records it."""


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
        groups.setdefault((experiment.backbone, experiment.data.dataset), []).append(experiment)
    outcomes: dict[Experiment, Outcome] = {}
    for experiments in groups.values():
        swept = [job for each in experiments if len(each.jobs) > 1 for job in each.all_jobs]
        on_val = {job: rows for job in swept if (rows := _read(job, "val")) is not None}
        val_scores = dict(zip(on_val, _score(experiments[0], "val", list(on_val.values())), strict=True))
        found = [_outcome(experiment, val_scores) for experiment in experiments]
        systems = [rows for outcome in found for rows in outcome.predictions.values()]
        scores = iter(_score(experiments[0], experiments[0].data.split, systems))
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
    routed = _read(job, job.data.split, routing_name(experiment.share))
    if routed is None or job.plan.mams is None or not experiment.declared.routes_at_random:
        return routed
    modules = job.plan.mams.module_names
    forced = {module: rows for module in modules if (rows := _read(job, job.data.split, module)) is not None}
    return routed_at_random(routed, forced, job.plan.seed) if len(forced) == len(modules) else None


def _read(job: Job, split: str, module: str = "auto") -> list[Prediction] | None:
    file = job.predictions_file(split, module)
    return [row for _, row in TextFile.read(file).json_records()] if file.is_file() else None


def _score(like: Experiment, split: str, systems: Sequence[Sequence[Prediction]]) -> list[Scored]:
    if not systems:
        return []
    clips = split_of(read_manifest(like.data.manifest), split)
    references = upstream_references(like.backbone, like.data.dataset, clips)
    captions = [{row["id"]: row["caption"] for row in rows} for rows in systems]
    return score_all(captions, references, describe_backbone(like.backbone).tokenizer, like.all_jobs[0].out / "scores")


def score_all(
    systems: Sequence[Captions], references: Mapping[str, Sequence[str]], tokenizer: Tokenizer, folder: Path
) -> list[Scored]:
    """Each system is scored on the clips that it captioned, which under `skip_bad` need not be all.

    Scores and their resamples are kept in `folder`, named by what was scored.
    """
    context = fingerprint([list(references.items()), tokenizer, RESAMPLES])
    files = [folder / f"{fingerprint([context, system])}.json" for system in systems]
    known = {file: stored for file in files if (stored := _stored(file)) is not None}
    groups: dict[tuple[str, ...], dict[Path, Captions]] = {}
    for file, system in zip(files, systems, strict=True):
        if file not in known:
            groups.setdefault(tuple(clip for clip in references if clip in system), {})[file] = system
    for ids, group in groups.items():
        log.info("scoring %d sets of %d captions", len(group), len(ids))
        found = _resampled_scores(list(group.values()), {clip: references[clip] for clip in ids}, tokenizer)
        for file, scored in zip(group, found, strict=True):
            known[file] = scored
            write_json(file, {"format": _FORMAT, **asdict(scored)})
    stood_in = [scored for scored in known.values() if scored.tokenizer not in (None, tokenizer)]
    if 0 < len(stood_in) < len(known):  # Java has gone since some were scored, and a gain needs one tokenizer.
        return [replace(each, notes=stood_in[0].notes) for each in score_all(systems, references, "python", folder)]
    return [known[file] for file in files]


def _resampled_scores(
    systems: Sequence[Captions], references: Mapping[str, Sequence[str]], tokenizer: Tokenizer
) -> list[Scored]:
    with scored_systems(build_corpus(systems, references, tokenizer), METRICS) as results:
        try:
            return [
                Scored(
                    {metric: value for metric, value in scores.values.items() if value is not None},
                    {metric: resampled(tally).round(6).tolist() for metric, tally in tallies.items()},
                    scores.cider_by_id,
                    scores.notes,
                    scores.tokenizer,
                )
                for scores, tallies in results
            ]
        except JavaError as error:
            raise TrainingError(f"METEOR stopped: {error}. The runs are kept; give the command again") from None


def _stored(file: Path) -> Scored | None:
    """None also for scores that were made without Java, once there is some."""
    with contextlib.suppress(UserError, TypeError):
        scored = Scored(**{key: value for key, value in read_record(file, _FORMAT).items() if key != "format"})
        return None if scored.notes and (scored.tokenizer is None or _has_java()) else scored
    return None


def _has_java() -> bool:
    try:
        return bool(java_command())
    except JavaError:
        return False
