"""A caption as a row, and a row as the text of each format. Neither a caption nor a name can become anything else."""

import csv
import html
import io
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass
from typing import Any

from mams.results import Made
from mams_patches.data.fields import collapse_whitespace
from mams_tools.output import to_json

Row = dict[str, Any]
_COLUMNS = ("video", "start", "end", "caption", "module", "times")
_FORMULA_STARTS = ("=", "+", "-", "@")
# SubRip has no escapes, and players take <i>, {\an8} and \N as markup. These are the full-width forms.
_SUBRIP_LOOKALIKES = str.maketrans("<>{}\\", "＜＞｛｝＼")
_NOTHING_SAID = "…"  # A cue without text is dropped, or ends the file.


def row_of(made: Made, prefix: str | None) -> Row:
    """As `--json` prints it."""
    row = asdict(made.caption) | {"video": made.name}
    text, name = row.pop("text"), made.name
    if row["score"] is None:
        del row["score"], row["threshold"]
    if row["start"] is None:
        del row["start"], row["end"]
    else:
        name += f"#t={row['start']},{row['end']}"
    return {"id": name, "caption": f"{prefix} {text}".strip() if prefix else text, **row}


@dataclass(frozen=True)
class Format:
    entry: Callable[[Row, int], str]
    """The text of a row, given its number from 1."""
    heading: str = ""
    is_subtitles: bool = False

    def text(self, row: Row, made: Made, number: int) -> str:
        start, end = made.span or (None, None)
        # A file name need not be valid text.
        return self.entry(row | {"start": start, "end": end}, number).encode(errors="backslashreplace").decode()


def _csv_line(cells: Iterable[object]) -> str:
    csv.writer(line := io.StringIO()).writerow(cells)
    return line.getvalue()


def _csv(row: Row, number: int) -> str:
    video, caption = row["video"], collapse_whitespace(row["caption"])
    cells = {
        "video": f"./{video}" if video.lstrip().startswith(_FORMULA_STARTS) else video,  # It is still the file's path.
        "caption": f"'{caption}" if caption.startswith(_FORMULA_STARTS) else caption,
        "times": " ".join(map(str, row["times"] or ())),
    }
    return _csv_line((row | cells)[column] for column in _COLUMNS)


def clock(seconds: float, point: str = ".") -> str:
    whole, milliseconds = divmod(round(seconds * 1000), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{point}{milliseconds:03}"


def _cue(row: Row, point: str, escape: Callable[[str], str]) -> str:
    text = escape(collapse_whitespace(row["caption"])) or _NOTHING_SAID
    return f"{clock(row['start'], point)} --> {clock(row['end'], point)}\n{text}\n\n"


def _srt(row: Row, number: int) -> str:
    return f"{number}\n" + _cue(row, ",", lambda text: text.translate(_SUBRIP_LOOKALIKES))


def _vtt(row: Row, number: int) -> str:
    return _cue(row, ".", lambda text: html.escape(text, quote=False))


FORMATS = {
    "jsonl": Format(lambda row, number: to_json(row) + "\n"),
    "csv": Format(_csv, _csv_line(_COLUMNS)),
    "srt": Format(_srt, is_subtitles=True),
    "vtt": Format(_vtt, "WEBVTT\n\n", is_subtitles=True),
    "txt": Format(lambda row, number: collapse_whitespace(row["caption"]) + "\n"),
}
