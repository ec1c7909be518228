"""BERT vocabularies: built from the training captions for a tiny model, or taken from a pretrained one."""

import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from tokenizers import normalizers, pre_tokenizers

from mams_patches.files import write_text
from mams_patches.models.hub import model_file

FROM_CAPTIONS = "captions"
VOCABULARY = "vocab.txt"
# The ids of bert-base-uncased, which some upstreams hard-code.
SPECIAL = ["[PAD]", *(f"[unused{n}]" for n in range(99)), "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
RESERVED = re.compile(r"\[(?:PAD|UNK|CLS|SEP|MASK|unused\d+)\]")
_NORMALIZER, _SPLITTER = normalizers.BertNormalizer(lowercase=True), pre_tokenizers.BertPreTokenizer()


def bert_words(text: str) -> list[str]:
    """What uncased BERT cuts into word pieces: lower case, without accents, and with punctuation apart."""
    return [word for word, _ in _SPLITTER.pre_tokenize_str(_NORMALIZER.normalize_str(text))]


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
