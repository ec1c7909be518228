"""Scripts that put no spaces between words: Chinese, Japanese, Thai, Lao, Khmer, Burmese and Tibetan."""

from collections.abc import Sequence

import regex

from mams_patches.scoring import python_tokenizer

_SCRIPTS = ("Han", "Hiragana", "Katakana", "Thai", "Lao", "Khmer", "Myanmar", "Tibetan")
_LETTER = "(?=\\p{L})[ー" + "".join(rf"\p{{{script}}}" for script in _SCRIPTS) + r"]\p{M}*"  # with its marks
_LETTERS = regex.compile(_LETTER)
_WIDE_PUNCTUATION = regex.compile(r"(?![\x00-\x7f’])\p{P}")
_LEAST_LETTERS = 3
_LONGEST_WORD = 10  # letters; Thai has spaces between phrases
_LEAST_SHARE = 0.1  # of the captions


def tokenize(captions: Sequence[str]) -> list[str]:
    """Each letter of these scripts is a word. Other text is split as the Python tokenizer splits it."""
    return python_tokenizer.tokenize([_LETTERS.sub(r" \g<0> ", _WIDE_PUNCTUATION.sub(" ", text)) for text in captions])


def lack_spaces(captions: Sequence[str]) -> bool:
    """False for text that a word segmenter has split."""
    return sum(map(_lacks_spaces, captions)) > _LEAST_SHARE * len(captions)


def _lacks_spaces(caption: str) -> bool:
    if caption.isascii():
        return False
    letters = [len(_LETTERS.findall(word)) for word in caption.split()]
    longest = max(letters, default=0)
    return longest > _LONGEST_WORD or (longest >= _LEAST_LETTERS and longest == sum(letters) and len(letters) <= 3)
