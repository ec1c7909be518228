"""The two ways to read a vocab.txt: as uncased BERT does, and exactly."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from mams_patches.errors import UserError
from mams_patches.models.text.spelling import Spelling, as_written
from mams_patches.models.vocabulary import RESERVED, SPECIAL, VOCABULARY, read_tokens, write_tokens

_JOINED = "##"
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
# A letter of an unspaced script with its marks, a word, or any other character; each with the space before it.
# No piece can be `##` or `[SEP]`, since each sign stands alone. Stored vocabularies depend on this pattern.
_PIECE = rf" ?(?:[{_UNSPACED}]\p{{M}}{{0,9}}|(?:(?![{_UNSPACED}])[\p{{L}}\p{{M}}\p{{N}}]){{1,50}}|[^ ])"
_SPLITTER = pre_tokenizers.Split(Regex(_PIECE), "isolated")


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
