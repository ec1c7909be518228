"""Scoring captions as their backbone's upstream does. Scores and their resamples are kept, named by what was scored."""

import contextlib
import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from mams_patches.backbone import describe_backbone
from mams_patches.data.manifest import Clip
from mams_patches.errors import TrainingError, UserError
from mams_patches.files import read_record, write_json
from mams_patches.scoring.corpus import Tokenizer, build_corpus
from mams_patches.scoring.java import JavaError, java_command
from mams_patches.scoring.scores import METRICS, RESAMPLES, resampled, scored_systems
from mams_tools.reproduce.fingerprints import fingerprint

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
    """The one that ran. Release 0.1 did not record it."""


def upstream_references(backbone: str, dataset: str, clips: Sequence[Clip]) -> dict[str, list[str]]:
    prepare = describe_backbone(backbone).reference_text
    return {clip.id: [prepare(caption, dataset) for caption in clip.captions] for clip in clips}


def score_all(
    systems: Sequence[Captions], references: Mapping[str, Sequence[str]], tokenizer: Tokenizer, folder: Path
) -> list[Scored]:
    """Each system is scored on the clips that it captioned, which under `skip_bad` need not be all."""
    context = fingerprint([list(references.items()), tokenizer, RESAMPLES])
    files = [folder / f"{fingerprint([context, system])}.json" for system in systems]
    known = {file: stored for file in files if (stored := _stored(file)) is not None}
    groups: dict[tuple[str, ...], dict[Path, Captions]] = {}
    for file, system in zip(files, systems, strict=True):
        if file not in known:
            groups.setdefault(tuple(clip for clip in references if clip in system), {})[file] = system
    for ids, group in groups.items():
        log.info("scoring %d sets of %d captions", len(group), len(ids))
        found = _score(list(group.values()), {clip: references[clip] for clip in ids}, tokenizer)
        for file, scored in zip(group, found, strict=True):
            known[file] = scored
            write_json(file, {"format": _FORMAT, **asdict(scored)})
    stood_in = [scored for scored in known.values() if scored.tokenizer not in (None, tokenizer)]
    if 0 < len(stood_in) < len(known):  # Java has gone since some were scored, and a gain needs one tokenizer.
        return [replace(each, notes=stood_in[0].notes) for each in score_all(systems, references, "python", folder)]
    return [known[file] for file in files]


def _score(systems: Sequence[Captions], references: Mapping[str, Sequence[str]], tokenizer: Tokenizer) -> list[Scored]:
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
