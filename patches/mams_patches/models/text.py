"""From captions to token ids and back, so that a learnt caption comes back as it was written.

A BERT vocabulary is built from the training captions for a tiny model, or taken from a pretrained one. It is read
either as uncased BERT does, or exactly. Before training, a warning names the captions that a model could not write
back even if it knew them by heart.
"""

import functools
import logging
import re
import unicodedata
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

import regex
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from mams_patches.data.fields import quoted
from mams_patches.errors import UserError
from mams_patches.files import read_record, write_json, write_text
from mams_patches.models.hub import model_file

log = logging.getLogger(__name__)
FROM_CAPTIONS = "captions"
VOCABULARY = "vocab.txt"
BERT, BERT_WORDS = "google-bert/bert-base-uncased", 30522
# The ids of bert-base-uncased, which some upstreams hard-code.
SPECIAL = ["[PAD]", *(f"[unused{n}]" for n in range(99)), "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
RESERVED = re.compile(r"\[(?:PAD|UNK|CLS|SEP|MASK|unused\d+)\]")
_NORMALIZER, _BERT_SPLITTER = normalizers.BertNormalizer(lowercase=True), pre_tokenizers.BertPreTokenizer()
SPELLING = "spelling.json"
_SPELLING_FORMAT = 1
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
_JOINED = "##"
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
# A letter of an unspaced script with its marks, a word, or any other character; each with the space before it.
# No piece can be `##` or `[SEP]`, since each sign stands alone. Stored vocabularies depend on this pattern.
_PIECE = rf" ?(?:[{_UNSPACED}]\p{{M}}{{0,9}}|(?:(?![{_UNSPACED}])[\p{{L}}\p{{M}}\p{{N}}]){{1,50}}|[^ ])"
_SPLITTER = pre_tokenizers.Split(Regex(_PIECE), "isolated")
_TIDIED = re.compile(r" (?=[.,!?]|' )|(?<= ') ")


def bert_words(text: str) -> list[str]:
    """What uncased BERT cuts into word pieces: lower case, without accents, and with punctuation apart."""
    return [word for word, _ in _BERT_SPLITTER.pre_tokenize_str(_NORMALIZER.normalize_str(text))]


def without_reserved(text: str) -> str:
    return " ".join(RESERVED.sub(" ", text).split())


def build_vocabulary(texts: Iterable[str], words: int) -> list[str]:
    """The commonest `words`, and single characters that spell the rest."""
    counts = Counter(word for text in texts for word in bert_words(text))
    common = sorted(counts, key=lambda word: (-counts[word], word))[:words]
    letters = sorted({letter for word in counts for letter in word})
    return list(dict.fromkeys([*SPECIAL, *common, *letters, *(f"##{letter}" for letter in letters)]))


def write_vocabulary(target: Path, source: str, texts: Iterable[str], words: int) -> int:
    """Write a vocab.txt from `texts`, or from the folder or hub model `source`. Returns its size."""
    tokens = build_vocabulary(texts, words) if source == FROM_CAPTIONS else read_tokens(model_file(source, VOCABULARY))
    write_tokens(target, tokens)
    return len(tokens)


def read_tokens(file: Path) -> list[str]:
    return file.read_text(encoding="utf-8").removesuffix("\n").split("\n")


def write_tokens(file: Path, tokens: Iterable[str]) -> None:
    write_text(file, "".join(f"{token}\n" for token in tokens))


@dataclass(frozen=True)
class Spelling:
    """How the training captions wrote what an uncased BERT vocabulary loses: capitals, accents and joined words.

    It is stored beside a vocab.txt. A vocabulary without one writes as BERT does.
    """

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
            return cls(**{key: value for key, value in read_record(file, _SPELLING_FORMAT).items() if key != "format"})
        except TypeError as error:
            raise UserError(f"{file} is damaged: {error}") from None

    def write(self, folder: Path) -> None:
        write_json(folder / SPELLING, {"format": _SPELLING_FORMAT, **asdict(self)})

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


class CaptionTokenizer(ABC):
    """Text that looks like a reserved token is read as text, and a reserved token is never written."""

    def __init__(self, tokens: Sequence[str], tokenizer: Tokenizer) -> None:
        self.tokens, self._tokenizer = tokens, tokenizer
        self.start, self.end = tokens.index("[CLS]"), tokens.index("[SEP]")

    def encode(self, text: str) -> list[int]:
        """Without `start` and `end`."""
        return list(self._tokenizer.encode(text).ids)

    def decode(self, ids: Iterable[int]) -> str:
        known = (self.tokens[each] for each in ids if each < len(self.tokens))  # A model may have spare outputs.
        return self._join([token for token in known if not RESERVED.fullmatch(token)])

    @abstractmethod
    def _join(self, tokens: list[str]) -> str: ...


class ExactTokenizer(CaptionTokenizer):
    """`##` marks every token that has no space before it, as in `man ##' ##s`, so nothing is lost."""

    def __init__(self, tokens: Sequence[str]) -> None:
        ids = {token if RESERVED.fullmatch(token) else _text_of(token): place for place, token in enumerate(tokens)}
        tokenizer = Tokenizer(models.WordPiece(ids, unk_token="[UNK]", continuing_subword_prefix=""))
        tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.Prepend(" "), _SPLITTER
        super().__init__(tokens, tokenizer)

    def _join(self, tokens: list[str]) -> str:
        return "".join(map(_text_of, tokens)).strip()


class UncasedTokenizer(CaptionTokenizer):
    def __init__(self, tokens: Sequence[str], spelling: Spelling | None) -> None:
        tokenizer = Tokenizer(models.WordPiece({token: place for place, token in enumerate(tokens)}, unk_token="[UNK]"))
        tokenizer.normalizer = normalizers.BertNormalizer(lowercase=True)
        tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        super().__init__(tokens, tokenizer)
        self.spelling = spelling

    def _join(self, tokens: list[str]) -> str:
        return as_written(decoders.WordPiece().decode(tokens), self.spelling)


def read_tokenizer(folder: Path) -> CaptionTokenizer:
    tokens, spelling = read_tokens(folder / VOCABULARY), Spelling.read(folder)
    for token in (token for token in ("[UNK]", "[CLS]", "[SEP]") if token not in tokens):
        raise UserError(f"the model's {VOCABULARY} has no {token}; it needs a BERT vocabulary")
    return ExactTokenizer(tokens) if spelling and spelling.exact else UncasedTokenizer(tokens, spelling)


def write_exact_vocabulary(folder: Path, texts: Iterable[str], words: int) -> int:
    """The commonest `words`, and single characters that spell the rest. Returns its size."""
    pieces = Counter(piece for text in texts if text for piece, _ in _SPLITTER.pre_tokenize_str(f" {text}"))
    counts = {piece[1:] if piece[0] == " " else _JOINED + piece: count for piece, count in pieces.items()}
    common = sorted(counts, key=lambda token: (-counts[token], token))[:words]
    letters = sorted({letter for piece in pieces for letter in piece} - {" "})
    after_space = {piece[1] for piece in pieces if piece[0] == " "}
    initials = [letter for letter in letters if letter.isascii() or letter in after_space]
    tokens = list(dict.fromkeys([*SPECIAL, *common, *initials, *(_JOINED + letter for letter in letters)]))
    write_tokens(folder / VOCABULARY, tokens)
    Spelling(exact=True).write(folder)
    return len(tokens)


def _text_of(token: str) -> str:
    return token.removeprefix(_JOINED) if token.startswith(_JOINED) else f" {token}"


def warn_of_changed(captions: Sequence[str], round_trip: Callable[[str], str], cure: str) -> None:
    back = {caption: round_trip(caption) for caption in dict.fromkeys(captions)}
    if changed := [caption for caption in captions if back[caption] != caption]:
        # Short, so that the change is not cut off; and more than a lost capital, if there is such a one.
        example = min(changed, key=lambda caption: (back[caption].lower() == caption.lower(), len(caption)))
        log.warning(
            f"warning: {len(changed):,} of {len(captions):,} training captions will not come back as written: "
            f"{quoted(example)} becomes {quoted(back[example])}. {cure}"
        )


def warn_of_cut(lengths: Sequence[int], room: int, max_words: int) -> None:
    """`max_words` leaves `room` tokens for a caption."""
    if cut := sum(length > room for length in lengths):
        log.warning(
            f"warning: {cut:,} of {len(lengths):,} training captions are cut at {room} tokens; "
            f"the longest needs max_words={max(lengths) + max_words - room}"
        )


@dataclass(frozen=True)
class UpstreamText:
    """What becomes of a caption on its way through an upstream backbone, whose tokenizer is uncased BERT's."""

    vocabulary: str
    """The setting."""
    max_words: int | None = None
    """The setting, if there is one."""
    own_tokens: int = 0
    """How many of those are [CLS] and [SEP]."""
    taught: Callable[[str], str] = without_reserved
    """What is left of a text when it is cut into word pieces."""
    tidies: bool = True
    """Whether its decoder closes the gaps at `.,!?` and apostrophes."""

    def prepare(self, captions: Sequence[str], assets: Path, *, is_benchmark: bool) -> None:
        """Store the captions' spelling unless published scores depend on upstream's text, and warn of what is lost."""
        file, spelling = next(assets.rglob(VOCABULARY), None), None
        if file is not None:
            file.with_name(SPELLING).unlink(missing_ok=True)  # that of the run that this one starts from
            if self.vocabulary == FROM_CAPTIONS and not is_benchmark:
                spelling = Spelling.learn(captions, self.taught)
                spelling.write(file.parent)
        # A vocabulary that stays in the checkout is taken to have every word.
        tokenizer = file and UncasedTokenizer(read_tokens(file), None)

        def round_trip(caption: str) -> str:
            text = self.taught(caption)
            text = " ".join(bert_words(tokenizer.decode(tokenizer.encode(text)) if tokenizer else text))
            return as_written(_TIDIED.sub("", text) if self.tidies else text, spelling)

        if self.max_words is not None:
            pieces = tokenizer.encode if tokenizer else bert_words
            lengths = [len(pieces(self.taught(caption))) for caption in captions]
            warn_of_cut(lengths, self.max_words - self.own_tokens, self.max_words)
        cure = "This backbone reads text as uncased BERT does. To keep it, use --backbone smolvlm, or git from scratch."
        warn_of_changed(captions, round_trip, cure)
