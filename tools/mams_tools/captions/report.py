"""What the user sees of a job: its lines or its JSON, its progress, and what deserves a warning."""

import logging
from collections import Counter
from typing import Any, TextIO

from tqdm import tqdm

from mams.results import Made, Skipped
from mams_patches.data.fields import quoted, some_of
from mams_patches.data.video.finding import PassedOver
from mams_patches.errors import printable
from mams_tools.captions.formats import Row, clock
from mams_tools.output import to_json

log = logging.getLogger(__name__)
_BAR = "captioning {percentage:3.0f}%|{bar}| {n:.1f}/{total} videos [{elapsed}, {remaining} left, {rate_fmt}]"
_REMEMBERED = 1000  # distinct captions
_MANY, _LARGE_SHARE = 5, 0.2  # of the same caption; it takes both to be worth a warning


class Report:
    """It keeps no row: even the JSON object is printed a row at a time."""

    def __init__(self, stdout: TextIO, as_json: bool, is_run: bool, passed: PassedOver) -> None:
        self._stdout, self._as_json, self._is_run, self._passed = stdout, as_json, is_run, passed
        self.made = self.already = self._empty = 0
        self.skipped: list[Skipped] = []
        self._first_empty, self._texts = "", Counter[str]()
        self._shares: dict[str, float] = {}  # of the videos that are under way
        self._bar: tqdm[Any] = tqdm(disable=True)
        if unknown := passed.unknown_types:
            kinds = [f"{count} {suffix or 'without extension'}" for suffix, count in unknown.most_common()]
            log.info("passed over %d files of unknown types: %s", unknown.total(), some_of(kinds))

    def start(self, total: int, already: int) -> None:
        self.already = already
        if already:
            log.info("%d of %d videos have their captions already", already, total)
        self._bar = tqdm(
            total=total, initial=already, unit="video", bar_format=_BAR, smoothing=0.05, leave=False, disable=None
        )

    def add(self, row: Row, made: Made) -> None:
        if self._as_json:
            self._stdout.write((", " if self.made else '{"captions": [') + to_json(row))
        else:
            tqdm.write(printable(self._line(row)), file=self._stdout)
        self.made += 1
        self._stdout.flush()
        self._advance(made.name, made.progress)
        if text := made.caption.text.strip():
            self._texts[text] += 1
            if len(self._texts) > _REMEMBERED:
                self._texts = Counter(dict(self._texts.most_common(_REMEMBERED // 10)))
        else:
            self._empty, self._first_empty = self._empty + 1, self._first_empty or row["id"]

    def skip(self, skipped: Skipped) -> None:
        log.warning("skipped: %s", skipped.reason)
        self.skipped.append(skipped)
        self._advance(skipped.name, 1)

    def close(self, finished: bool) -> None:
        """Also after an error or Ctrl-C, so that the rows before it are one JSON object."""
        self._bar.close()
        if self._empty:
            log.warning("warning: %d of %d captions are empty, as for %s", self._empty, self.made, self._first_empty)
        for text, count in self._texts.most_common(1):
            if count >= max(_MANY, _LARGE_SHARE * self.made):
                message = "warning: %d of %d captions are the same, %s; check the videos, the model and the prompt"
                log.warning(message, count, self.made, quoted(text))
        if self._as_json and (finished or self.made):
            reasons = [*((each.name, each.reason) for each in self.skipped), *self._passed.unreadable.items()]
            rest = {
                "skipped": [{"video": name, "reason": reason} for name, reason in reasons],
                "unknown_types": self._passed.unknown_types,
                "already_captioned": self.already,
            }
            print(("" if self.made else '{"captions": [') + "], " + to_json(rest)[1:], file=self._stdout, flush=True)

    def _advance(self, name: str, share: float) -> None:
        step = share - self._shares.pop(name, 0)
        if share < 1:
            self._shares[name] = share
        if self._bar.total:
            self._bar.update(min(step, self._bar.total - self._bar.n))  # Fractions may add up to a little more.

    def _line(self, row: Row) -> str:
        """A run's line counts frames, as scripts written for the first release expect."""
        if self._is_run or (times := row["times"]) is None:
            frames = f"frames {row['frames']}"
        else:
            frames = f"frame{'s' * (len(times) > 1)} at {', '.join(f'{time:.1f}' for time in times)} s"
        span = f" {clock(row['start'])}-{clock(row['end'])}" if "start" in row else ""
        return f"{row['video']}{span}: {row['caption']}  [{row['module']} module, {frames}]"
