"""BERT vocabularies: built from the training captions for a tiny model, or taken from a pretrained one."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from tokenizers import normalizers, pre_tokenizers

from mams_patches.errors import UserError
from mams_patches.files import write_text

FROM_CAPTIONS = "captions"
# The ids of bert-base-uncased, which some upstreams hard-code.
_SPECIAL = ["[PAD]", *(f"[unused{n}]" for n in range(99)), "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
_NORMALIZER, _SPLITTER = normalizers.BertNormalizer(lowercase=True), pre_tokenizers.BertPreTokenizer()


def bert_words(text: str) -> list[str]:
    """What uncased BERT cuts into word pieces: lower case, without accents, and with punctuation apart."""
    return [word for word, _ in _SPLITTER.pre_tokenize_str(_NORMALIZER.normalize_str(text))]


def build_vocabulary(texts: Iterable[str], words: int) -> list[str]:
    """The commonest `words`, and single characters that spell the rest."""
    counts = Counter(word for text in texts for word in bert_words(text))
    common = sorted(counts, key=lambda word: (-counts[word], word))[:words]
    letters = sorted({letter for word in counts for letter in word})
    return list(dict.fromkeys([*_SPECIAL, *common, *letters, *(f"##{letter}" for letter in letters)]))


def write_vocabulary(target: Path, source: str, texts: Iterable[str], words: int) -> int:
    """Write a vocab.txt from `texts`, or from the folder or hub model `source`. Returns its size."""
    if source == FROM_CAPTIONS:
        tokens = build_vocabulary(texts, words)
    else:
        tokens = model_file(source, "vocab.txt").read_text(encoding="utf-8").removesuffix("\n").split("\n")
    write_text(target, "".join(f"{token}\n" for token in tokens))
    return len(tokens)


def model_file(source: str, name: str) -> Path:
    """The file `name` of a model in a folder or on the Hugging Face hub."""
    if Path(source).is_dir():
        if not (Path(source) / name).is_file():
            raise UserError(f"{source} has no {name}")
        return Path(source) / name
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(source, name))
    except Exception as error:  # The hub raises its own, its HTTP client's and built-in errors.
        reason = type(error).__name__
        raise UserError(f"{source} is no folder, and the hub did not give its {name} ({reason})") from error
