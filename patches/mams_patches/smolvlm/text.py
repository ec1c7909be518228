"""The text around a video's tokens, and where a caption's sentences end."""

import re
from collections.abc import Iterator, Sequence
from datetime import timedelta
from pathlib import Path

from tokenizers import Tokenizer

from mams_patches.errors import UserError

COUNTS: tuple[str, ...] = ("one", "two", "three", "four", "five", "six", "seven", "eight")
COUNTS += ("nine", "ten", "eleven", "twelve", "thirteen", "fourteen", "fifteen", "sixteen")
# A full stop counts once white space follows it, and no small letter after that. This leaves "3.5" whole.
_END = re.compile(r"[.!?]+[\"'”’)]*(?=\s(?!\s*[a-z]))|[。！？]|(?<=[^\s:])(?=[ \t]*\n)")
_TITLES = r"\b(?:Mr|Mrs|Ms|Dr|Prof|St|Mt|Jr|Sr|Bros|Inc|vs)"
_ABBREVIATION = re.compile(rf"(?:{_TITLES}|\w No|\b[A-Za-z]\.[A-Za-z]|\s[A-Z]|(?:^|\n)\s*\d+)\.$")
_OPEN_QUOTE = re.compile(r'(?:^|[\s(])"[^"]*$|“[^”]*$')


class Prompter:
    """The model was trained on exactly these words, which its processor also writes."""

    def __init__(self, folder: Path) -> None:
        try:
            self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        except Exception as error:  # The library raises nothing narrower.
            raise UserError(f"cannot read {folder / 'tokenizer.json'}: {error}") from None
        self.tokenizer.no_padding()
        self.tokenizer.no_truncation()
        if (end := self.tokenizer.token_to_id("<end_of_utterance>")) is None:
            raise UserError(f"{folder / 'tokenizer.json'} has no <end_of_utterance>, so it is not SmolVLM's")
        self.end: int = end

    def ids(self, times: Sequence[float], duration: float, question: str, tokens_per_frame: int) -> list[int]:
        """For frames at `times` in a video of `duration`, both in seconds."""
        length = timedelta(seconds=int(duration))
        opening = f"You are provided the following series of {COUNTS[len(times) - 1]} frames from a {length} "
        frame = f"<fake_token_around_image><global-img>{'<image>' * tokens_per_frame}<fake_token_around_image>"
        frames = (f"\nFrame from {int(time // 60):02d}:{int(time % 60):02d}:{frame}" for time in times)
        return [
            *self._encode(f"<|im_start|>User: {opening}[H:MM:SS] video.\n{''.join(frames)}"),
            *self.closing(question),
        ]

    def closing(self, question: str) -> list[int]:
        """What follows the frames."""
        return [*self._encode(f"\n\n{question}", as_text=True), *self._encode("<end_of_utterance>\nAssistant:")]

    def answer(self, caption: str) -> list[int]:
        return [*self._encode(f" {caption}", as_text=True), self.end]

    def text(self, ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode(list(ids), skip_special_tokens=True))

    def _encode(self, text: str, as_text: bool = False) -> list[int]:
        """`as_text` spells out what looks like a special token, so that a user's `<image>` is not taken for one."""
        self.tokenizer.encode_special_tokens = as_text
        return list(self.tokenizer.encode(text, add_special_tokens=False).ids)


def sentence_ends(text: str) -> Iterator[int]:
    for match in _END.finditer(text):
        before = text[: match.end()]
        if not _OPEN_QUOTE.search(before) and not _ABBREVIATION.search(before):
            yield match.end()


def first_sentence(text: str) -> str:
    return " ".join(text[: next(sentence_ends(text), None)].split())


def whole_sentences(text: str) -> str:
    """On one line, and without a last sentence that the limit on tokens cut short."""
    return " ".join(text[: max(sentence_ends(text + " "), default=None)].split())
