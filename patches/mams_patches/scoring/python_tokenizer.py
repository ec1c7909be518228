"""The Penn Treebank rules that matter for captions, for machines without Java."""

import re
from collections.abc import Sequence

import regex
from pycocoevalcap.tokenizer.ptbtokenizer import PUNCTUATIONS

_PLAIN_PUNCTUATION = str.maketrans({"’": "'", "‘": "'", "“": '"', "”": '"', "–": " ", "—": " ", "…": " "})
_CLITIC = re.compile(r"(?<=\w)(n't|'(?:s|m|d|re|ve|ll))\b")
_FUSED = re.compile(r"\b(can(?=not\b)|(?:gon|wan)(?=na\b)|got(?=ta\b)|(?:lem|gim)(?=me\b))")
# re's \w leaves out vowel signs, accents and joiners, which are parts of words in Hindi, Thai or Persian.
_WORD_CHARACTER = r"[\p{L}\p{N}\p{M}_\u200c\u200d]"
_TOKEN = regex.compile(
    r"""
      (?:n't|'(?:s|m|d|re|ve|ll|em|\d0s))(?!\w)
    | (?:[a-z]\.){2,}(?!\w)                                          # u.s.
    | (?:mr|mrs|ms|dr|st|jr|sr|vs|etc|inc|co|mt|ft|prof)\.(?!\w)
    | \d+(?:[.,:]\d+)+(?:-\w+)*                                      # 3.5, 1,000, 10:30
    | (?:[dlo]'(?=\w\w))?\w+(?:[-/]\w+|(?<=[a-z])\.[a-z]\w*)*        # o'clock, t-shirt, and/or, example.com
    | [?!]{2,} | \*+ | \S
    """.replace(r"\w", _WORD_CHARACTER),
    regex.VERBOSE,
)
# The standard scorer means to drop brackets, but compares these names in upper case and so keeps them.
_RENAMED = {"(": "-lrb-", ")": "-rrb-", "[": "-lsb-", "]": "-rsb-", "{": "-lcb-", "}": "-rcb-"}
_DROPPED = {*PUNCTUATIONS, '"'}


def tokenize(captions: Sequence[str]) -> list[str]:
    """Lower-case words without punctuation."""
    return [_tokenize(caption) for caption in captions]


def _tokenize(caption: str) -> str:
    text = caption.lower().translate(_PLAIN_PUNCTUATION)
    text = _FUSED.sub(r"\1 ", _CLITIC.sub(r" \1", text))
    return " ".join(_RENAMED.get(token, token) for token in _TOKEN.findall(text) if token not in _DROPPED)
