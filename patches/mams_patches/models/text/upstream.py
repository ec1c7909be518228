"""What becomes of a caption on its way through an upstream backbone, whose tokenizer is uncased BERT's."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from mams_patches.models.text.checking import warn_of_changed, warn_of_cut
from mams_patches.models.text.spelling import SPELLING, Spelling, as_written
from mams_patches.models.text.tokenizing import UncasedTokenizer
from mams_patches.models.vocabulary import FROM_CAPTIONS, VOCABULARY, bert_words, read_tokens, without_reserved

_TIDIED = re.compile(r" (?=[.,!?]|' )|(?<= ') ")


@dataclass(frozen=True)
class UpstreamText:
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
