"""How the training captions wrote what an uncased BERT vocabulary loses: capitals, accents and joined words."""

import functools
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

import regex

from mams_patches.errors import UserError
from mams_patches.files import read_record, write_json
from mams_patches.models.vocabulary import bert_words, without_reserved

SPELLING = "spelling.json"
_FORMAT = 1
_MOST_PARTS = 12  # of one written word; an unspaced sentence is not worth an entry
_WIDE = r"[\p{Han}\p{Hiragana}\p{Katakana}ー、。「」，！？：；（）]"
# The spaces that BERT adds, for words that no training caption has.
_GAPS = {
    "apostrophe": regex.compile(r"(?<=\w) (?=['’] (?:s|t|d|m|re|ve|ll)\b)|(?<=\w ['’]) (?=(?:s|t|d|m|re|ve|ll)\b)"),
    "hyphen": regex.compile(r"(?<=\w) (?=- \w)|(?<=\w -) (?=\w)"),
    "number": regex.compile(r"(?<=\d ?[.:]) (?=\d)|(?<=\d ?,) (?=\d{3}\b)"),
    "punctuation": regex.compile(r" (?=[.,:;!?%)\]])|(?<=[(\[]) "),
    "unspaced": regex.compile(rf"(?<={_WIDE}) (?={_WIDE})"),
}


@dataclass(frozen=True)
class Spelling:
    """It is stored beside a vocab.txt. A vocabulary without one writes as BERT does."""

    exact: bool = False
    """The vocabulary holds the text as it was written, so there is nothing to restore."""
    words: dict[str, str] = field(default_factory=dict)
    """From BERT's words to their commonest written form, such as from `t - shirt` to `T-shirt`."""
    first_words: dict[str, str] = field(default_factory=dict)
    """The same, where a caption starts."""
    closed_gaps: list[str] = field(default_factory=list)

    @classmethod
    def learn(cls, captions: Sequence[str], taught: Callable[[str], str] = str) -> Self:
        """`taught` gives what is left of a text when it reaches the tokenizer."""
        parts = functools.cache(lambda word: " ".join(bert_words(taught(word))))
        first: dict[str, Counter[str]] = defaultdict(Counter)
        later: dict[str, Counter[str]] = defaultdict(Counter)
        for caption in captions:
            for place, word in enumerate(caption.split()):
                if (key := parts(word)) and key.count(" ") < _MOST_PARTS:
                    (later if place else first)[key][word] += 1
        first_words = {key: _commonest(forms) for key, forms in sorted(first.items())}
        words = {key: word for key, word in first_words.items() if not word[0].isupper()}
        words |= {key: _commonest(forms) for key, forms in sorted(later.items())}
        # A gap stays open where most captions write it so, as those do that a tokenizer has already split.
        written, split = "\n".join(captions), "\n".join(" ".join(map(parts, each.split())) for each in captions)
        return cls(
            words={key: word for key, word in words.items() if word != key},
            first_words={key: word for key, word in first_words.items() if word != words.get(key, key)},
            closed_gaps=[
                name for name, gap in _GAPS.items() if 2 * len(gap.findall(written)) <= len(gap.findall(split))
            ],
        )

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        if not (file := folder / SPELLING).is_file():
            return None
        try:
            return cls(**{key: value for key, value in read_record(file, _FORMAT).items() if key != "format"})
        except TypeError as error:
            raise UserError(f"{file} is damaged: {error}") from None

    def write(self, folder: Path) -> None:
        write_json(folder / SPELLING, {"format": _FORMAT, **asdict(self)})

    def restore(self, text: str) -> str:
        parts, written, start = bert_words(text), [], 0
        while start < len(parts):
            for end in range(min(start + _MOST_PARTS, len(parts)), start, -1):
                key = " ".join(parts[start:end])
                if word := (start == 0 and self.first_words.get(key)) or self.words.get(key):
                    break
            written.append(word or key)
            start = end
        text = unicodedata.normalize("NFC", " ".join(written))  # BERT takes Korean syllables apart.
        for name in (name for name in _GAPS if name in self.closed_gaps):
            text = _GAPS[name].sub("", text)
        return text


def as_written(text: str, spelling: Spelling | None) -> str:
    """A BERT tokenizer's decoded `text` as a caption. Without a spelling it stays as upstream scores it."""
    return text.strip() if spelling is None else spelling.restore(without_reserved(text).removeprefix("##"))


def _commonest(forms: Counter[str]) -> str:
    return min(forms, key=lambda word: (-forms[word], word))
