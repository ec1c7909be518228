"""Scoring one set of predictions."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

from mams_patches.errors import UserError
from mams_patches.scoring import tallies
from mams_patches.scoring.corpus import Corpus, Tokenizer, build_corpus
from mams_patches.scoring.java import JavaError
from mams_patches.scoring.meteor import Meteor
from mams_patches.scoring.tallies import Tally

METRICS = ("bleu4", "meteor", "rouge_l", "cider")
FEWEST_VIDEOS_FOR_CIDER = 50
_PYTHON_METRICS = {"bleu4": tallies.bleu, "rouge_l": tallies.rouge_l, "cider": tallies.cider}


@dataclass(frozen=True)
class Scores:
    """All times 100. `values` has each metric that was asked for; where it is None, `notes` says why."""

    values: dict[str, float | None]
    notes: list[str] = field(default_factory=list)
    bleu: list[float] = field(default_factory=list)  # BLEU-1 to BLEU-4
    cider_by_id: dict[str, float] = field(default_factory=dict)
    tokenizer: Tokenizer = "ptb"  # the one that ran
    warnings: list[str] = field(default_factory=list)  # of scores that are computed rightly, and mean little


def score(
    predictions: Mapping[str, str],
    references: Mapping[str, Sequence[str]],
    metrics: Sequence[str] = METRICS,
    tokenizer: Tokenizer = "ptb",
) -> Scores:
    """Score one caption a clip. "ptb" falls back to "python" without Java; "none" only collapses whitespace."""
    check_metrics(metrics)
    with scored_systems(build_corpus([predictions], references, tokenizer), metrics) as [(scores, _)]:
        return scores


def check_metrics(metrics: Sequence[str]) -> None:
    if unknown := [metric for metric in metrics if metric not in METRICS]:
        raise UserError(f"there is no metric called {unknown[0]!r}. Choose among {', '.join(METRICS)}.")


@contextmanager
def scored_systems(corpus: Corpus, metrics: Sequence[str]) -> Iterator[list[tuple[Scores, dict[str, Tally]]]]:
    """Each system's scores, and the tallies behind them, which last as long as the block."""
    notes = list(corpus.notes)
    if "cider" in metrics and len(corpus.ids) == 1:
        notes.append("CIDEr is meaningless for one video: it weighs words by their rarity across videos, so it is 0.")
    tallied = [
        {name: tally(captions, corpus.references) for name, tally in _PYTHON_METRICS.items() if name in metrics}
        for captions in corpus.systems
    ]
    values = [{name: tally.value() for name, tally in system.items()} for system in tallied]
    with ExitStack() as stack:
        if "meteor" in metrics:
            try:
                meteor = stack.enter_context(Meteor())
                found = [meteor.tally(captions, corpus.references) for captions in corpus.systems]
                for n, value in enumerate([tally.value() for tally in found]):
                    tallied[n]["meteor"], values[n]["meteor"] = found[n], value
            except JavaError as error:
                notes.append(f"METEOR was not computed: {error}.")
        yield [
            (_scores({name: known.get(name) for name in metrics}, system, corpus, notes), system)
            for known, system in zip(values, tallied, strict=True)
        ]


def _scores(values: dict[str, float | None], system: dict[str, Tally], corpus: Corpus, notes: list[str]) -> Scores:
    bleu = tallies.bleu_1_to_4(system["bleu4"].rows.sum(axis=0)) if "bleu4" in system else []
    ciders = zip(corpus.ids, system["cider"].rows[:, 0].tolist(), strict=True) if "cider" in system else ()
    return Scores(
        values=values,
        notes=list(notes),
        bleu=[100 * value for value in bleu],
        cider_by_id={clip: 100 * value for clip, value in ciders},
        tokenizer=corpus.tokenizer,
        warnings=_too_few(len(corpus.ids)) if "cider" in system else [],
    )


def _too_few(videos: int) -> list[str]:
    if not 1 < videos < FEWEST_VIDEOS_FOR_CIDER:  # One video has a note.
        return []
    return [
        f"CIDEr means little on only {videos} videos: it weighs words by their rarity across videos, so useless "
        f"captions can score well. Score {FEWEST_VIDEOS_FOR_CIDER} or more."
    ]
