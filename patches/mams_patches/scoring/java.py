"""Running the two Java programs that pycocoevalcap ships: Stanford's PTB tokenizer and METEOR."""

import contextlib
import os
import queue
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import IO, Self, cast

import numpy as np
from pycocoevalcap.meteor.meteor import METEOR_JAR
from pycocoevalcap.tokenizer.ptbtokenizer import PUNCTUATIONS, STANFORD_CORENLP_3_4_1_JAR

from mams_patches.scoring.tallies import References, Tally

TOKENIZER_PATIENCE_SECONDS = 120.0
_SLOWEST_CHARACTERS_A_SECOND = 50_000

METEOR_PATIENCE_SECONDS = 300.0  # for one answer; the first waits for the paraphrase table to load

# Columns of the statistics that METEOR returns for one caption.
_COLUMNS = 23
_LENGTHS, _CHUNKS, _MATCHED = slice(0, 2), 20, slice(21, 23)


class JavaError(Exception):
    """Java is absent, failed or did not answer. Scoring goes on without it, and passes the reason on."""


def java_command() -> list[str]:
    home = os.environ.get("JAVA_HOME")
    java = shutil.which("java") or (home and shutil.which("java", path=str(Path(home, "bin"))))
    if not java:
        raise JavaError("Java was not found; install a Java runtime, version 8 or later")
    # METEOR reads and writes numbers in the default locale, and text in the default encoding.
    return [java, "-Dfile.encoding=UTF-8", "-Duser.language=en", "-Duser.country=US", "-XX:-UsePerfData"]


def jar(folder: str, name: str) -> Path:
    return Path(str(resources.files(f"pycocoevalcap.{folder}") / name))


def last_words(stderr: bytes) -> str:
    """The line of Java's error output that says most."""
    lines = [line for line in stderr.decode(errors="replace").splitlines() if line.strip() and not line[0].isspace()]
    return lines[-1][:200] if lines else "no message"


def ptb_tokenize(captions: Sequence[str]) -> list[str]:
    """Lower-case words without punctuation, by the tokenizer behind published scores. Each caption must be one line.

    pycocoevalcap's own wrapper writes into its install folder, waits for ever and never counts the lines it gets back.
    """
    path = jar("tokenizer", STANFORD_CORENLP_3_4_1_JAR)
    command = [*java_command(), "-cp", path.name, "edu.stanford.nlp.process.PTBTokenizer"]
    text = "".join(caption + "\n" for caption in captions).encode()
    timeout = TOKENIZER_PATIENCE_SECONDS + len(text) / _SLOWEST_CHARACTERS_A_SECOND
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


class Meteor:
    """One Java process of METEOR 1.5, through the jar's line protocol. Its tallies work until the `with` block ends.

    pycocoevalcap's own wrapper never drains stderr, waits for ever, and lets `|||` in a reference split it in two.
    """

    def __enter__(self) -> Self:
        path = jar("meteor", METEOR_JAR)
        # The jar finds its data by a URL, in which a space in the install path would be escaped; -a avoids that.
        options = ["-", "-", "-stdio", "-l", "en", "-norm", "-a", "data/paraphrase-en.gz"]
        command = [*java_command(), "-Xmx2G", "-jar", path.name, *options]
        self._stderr = tempfile.TemporaryFile()
        try:
            self._process = subprocess.Popen(
                command, cwd=path.parent, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._stderr
            )
        except OSError as error:
            self._stderr.close()
            raise JavaError(f"Java did not start ({error.strerror})") from None
        # A thread does the talking, so that neither a full pipe nor a silent process can block the caller.
        self._questions: queue.SimpleQueue[tuple[str, int] | None] = queue.SimpleQueue()
        self._answers: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        threading.Thread(target=self._talk, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._questions.put(None)
        self._process.kill()
        self._process.wait()
        self._stderr.close()

    def tally(self, captions: Sequence[str], references: References) -> Tally:
        rows = np.array([self._statistics(*pair) for pair in zip(captions, references, strict=True)])
        # METEOR's corpus total leaves out the single chunk of a caption that matches in full.
        rows[(rows[:, _LENGTHS] == rows[:, _MATCHED]).all(axis=1) & (rows[:, _CHUNKS] == 1), _CHUNKS] = 0
        return Tally(rows, self._value_of)

    def _statistics(self, caption: str, references: Sequence[str]) -> list[float]:
        # METEOR's normaliser puts spaces around a bar anyway, so doing it first changes no score.
        texts = [text.replace("|", " | ") for text in (*references, caption)]
        return self._ask(" ||| ".join(["SCORE", *texts]), lines=1, numbers=_COLUMNS)

    def _value_of(self, total: np.ndarray) -> float:
        return self._ask("EVAL ||| " + " ".join(f"{number:.1f}" for number in total), lines=2, numbers=2)[0]

    def _ask(self, question: str, lines: int, numbers: int) -> list[float]:
        self._questions.put((question, lines))
        try:
            answer = self._answers.get(timeout=METEOR_PATIENCE_SECONDS)
        except queue.Empty:
            raise JavaError(f"METEOR gave no answer in {METEOR_PATIENCE_SECONDS:.0f} s") from None
        with contextlib.suppress(ValueError):
            if len(values := [float(word) for word in answer.split()]) == numbers:
                return values
        self._stderr.seek(0)
        raise JavaError(f"Java failed ({last_words(self._stderr.read() or answer)})")

    def _talk(self) -> None:
        stdin, stdout = cast(IO[bytes], self._process.stdin), cast(IO[bytes], self._process.stdout)
        with contextlib.suppress(OSError), stdin, stdout:
            for question, lines in iter(self._questions.get, None):
                stdin.write(question.encode() + b"\n")
                stdin.flush()
                self._answers.put(b"".join(stdout.readline() for _ in range(lines)))
        self._answers.put(b"")
