"""Stanford's PTB tokenizer, the one behind published scores.

pycocoevalcap's own wrapper writes into its install folder, waits for ever and never counts the lines it gets back.
"""

import subprocess
from collections.abc import Sequence

from pycocoevalcap.tokenizer.ptbtokenizer import PUNCTUATIONS, STANFORD_CORENLP_3_4_1_JAR

from mams_patches.scoring.java import JavaError, jar, java_command, last_words

PATIENCE_SECONDS = 120.0
_SLOWEST_CHARACTERS_A_SECOND = 50_000


def tokenize(captions: Sequence[str]) -> list[str]:
    """Lower-case words without punctuation. Each caption must be one line."""
    path = jar("tokenizer", STANFORD_CORENLP_3_4_1_JAR)
    command = [*java_command(), "-cp", path.name, "edu.stanford.nlp.process.PTBTokenizer"]
    text = "".join(caption + "\n" for caption in captions).encode()
    timeout = PATIENCE_SECONDS + len(text) / _SLOWEST_CHARACTERS_A_SECOND
    try:
        done = subprocess.run(
            [*command, "-preserveLines", "-lowerCase"],
            input=text,
            capture_output=True,
            cwd=path.parent,
            timeout=timeout,
        )
    except subprocess.TimeoutExpired:
        raise JavaError(f"the PTB tokenizer did not finish in {timeout:.0f} s") from None
    except OSError as error:
        raise JavaError(f"Java did not start ({error.strerror})") from None
    if done.returncode != 0:
        raise JavaError(f"Java failed ({last_words(done.stderr or done.stdout)})")
    lines = done.stdout.decode(errors="replace").removesuffix("\n").split("\n")
    if len(lines) != len(captions):
        raise JavaError(f"the PTB tokenizer returned {len(lines)} lines for {len(captions)} captions")
    return [" ".join(word for word in line.rstrip().split(" ") if word not in PUNCTUATIONS) for line in lines]
