"""METEOR 1.5, through the jar's line protocol.

pycocoevalcap's own wrapper never drains stderr, waits for ever, and lets `|||` in a reference split it in two.
"""

import contextlib
import queue
import subprocess
import tempfile
import threading
from collections.abc import Sequence
from typing import IO, Self, cast

import numpy as np
from pycocoevalcap.meteor.meteor import METEOR_JAR

from mams_patches.scoring.java import JavaError, jar, java_command, last_words
from mams_patches.scoring.tallies import References, Tally

PATIENCE_SECONDS = 300.0  # for one answer; the first waits for the paraphrase table to load

# Columns of the statistics that the jar returns for one caption.
_COLUMNS = 23
_LENGTHS, _CHUNKS, _MATCHED = slice(0, 2), 20, slice(21, 23)


class Meteor:
    """One Java process. Its tallies work until the `with` block ends."""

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
            answer = self._answers.get(timeout=PATIENCE_SECONDS)
        except queue.Empty:
            raise JavaError(f"METEOR gave no answer in {PATIENCE_SECONDS:.0f} s") from None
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
