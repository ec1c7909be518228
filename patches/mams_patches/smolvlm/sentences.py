"""Where a caption's sentences end."""

import re
from collections.abc import Iterator

# A full stop counts once white space follows it, which leaves "3.5" whole.
_END = re.compile(r"[.!?]+[\"'”’)]*(?=\s)|[。！？]|(?<=[^\s:])(?=[ \t]*\n)")
_ABBREVIATION = re.compile(r"(?:\b(?:Mr|Mrs|Ms|Dr|Prof|St|Mt|Jr|Sr|vs)|\b[A-Za-z]\.[A-Za-z]|\s[A-Z]|(?:^|\n)\s*\d+)\.$")


def sentence_ends(text: str) -> Iterator[int]:
    for match in _END.finditer(text):
        before = text[: match.end()]
        in_quotes = before.count('"') % 2 or before.count("“") > before.count("”")
        if not in_quotes and not _ABBREVIATION.search(before):
            yield match.end()


def first_sentence(text: str) -> str:
    return " ".join(text[: next(sentence_ends(text), None)].split())


def whole_sentences(text: str) -> str:
    """On one line, and without a last sentence that the limit on tokens cut short."""
    return " ".join(text[: max(sentence_ends(text + " "), default=None)].split())
