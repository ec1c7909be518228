"""Predictions and references, checked against each other and tokenized."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Literal

from mams_patches.data.fields import parse_caption, some_of
from mams_patches.errors import UserError
from mams_patches.scoring import ptb_tokenizer, python_tokenizer, unspaced
from mams_patches.scoring.java import JavaError

Tokenizer = Literal["ptb", "python", "none", "characters"]


@dataclass(frozen=True)
class Corpus:
    """`references` and each system's captions are in the order of `ids`."""

    ids: list[str]
    references: list[list[str]]
    systems: list[list[str]]
    tokenizer: Tokenizer
    notes: list[str]


def check_ids(predictions: Mapping[str, object], references: Mapping[str, object], name: str, scope: str) -> None:
    missing = [clip for clip in references if clip not in predictions]
    extra = [clip for clip in predictions if clip not in references]
    faults = [f"{len(missing):,} missing ({some_of(missing)})"] if missing else []
    faults += [f"{len(extra):,} extra ({some_of(extra)})"] if extra else []
    if faults:
        raise UserError(
            f"the ids in {name} do not match {scope}: {'; '.join(faults)}. "
            "Give exactly one prediction for each clip of the split."
        )


def build_corpus(
    systems: Sequence[Mapping[str, str]], references: Mapping[str, Sequence[str]], tokenizer: Tokenizer
) -> Corpus:
    if not references:
        raise UserError("there are no clips to score. Choose a split that has some.")
    for predictions in systems:
        check_ids(predictions, references, "the predictions", "the references")
    ids = list(references)
    groups = [[parse_caption(caption, f"clip {clip}") for caption in references[clip]] for clip in ids]
    groups += [[parse_caption(system[clip], f"prediction {clip}") for clip in ids] for system in systems]
    tokenized, used, notes = _tokenize([caption for group in groups for caption in group], tokenizer)
    sides = [[caption for group in groups[: len(ids)] for caption in group], *groups[len(ids) :]]
    if used != "characters" and any(map(unspaced.lack_spaces, sides)):
        notes.append(
            "Some captions have no spaces between words, so a whole phrase counts as one word and the scores are "
            "too low. Use `mams score --tokenizer characters`, or put spaces between the words."
        )
    stream = iter(tokenized)
    groups = [list(islice(stream, len(group))) for group in groups]
    # ROUGE-L would give an empty prediction full marks against an empty reference.
    kept = [[caption for caption in group if caption] for group in groups[: len(ids)]]
    if bare := [clip for clip, group in zip(ids, kept, strict=True) if not group]:
        raise UserError(f"no reference caption has a word in it for {some_of(bare)}. Add captions or drop the clips.")
    for whose, captions in zip(("predictions", "other predictions"), groups[len(ids) :], strict=False):
        if (empty := captions.count("")) >= len(ids) / 2:
            notes.append(f"{empty:,} of the {len(ids):,} {whose} are empty or have no words, and score 0.")
    return Corpus(ids, kept, groups[len(ids) :], used, notes)


def _tokenize(captions: list[str], tokenizer: Tokenizer) -> tuple[list[str], Tokenizer, list[str]]:
    if tokenizer == "none":
        return captions, "none", []
    if tokenizer == "python":
        return python_tokenizer.tokenize(captions), "python", []
    if tokenizer == "characters":
        return unspaced.tokenize(captions), "characters", []
    if tokenizer != "ptb":
        raise UserError(f"there is no tokenizer called {tokenizer!r}. Use ptb, python, none or characters.")
    try:
        return ptb_tokenizer.tokenize(captions), "ptb", []
    except JavaError as error:
        note = f"The Python tokenizer stands in for the PTB tokenizer, so scores may differ slightly: {error}."
        return python_tokenizer.tokenize(captions), "python", [note]
