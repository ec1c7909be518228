"""From a row to its clips: their captions, segments and split."""

import posixpath
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from mams_patches.data import fields
from mams_patches.data.cells import is_time, listed, time_pair
from mams_patches.errors import UserError
from mams_tools.prepare.custom import names as known
from mams_tools.prepare.custom.conventions import plain_row
from mams_tools.prepare.custom.documents import first_object, inner_rows_key
from mams_tools.prepare.custom.names import Keys, Names, Notes, Row, keys_like, named_split
from mams_tools.prepare.entries import Entry, video_name

_SPLIT_VALUES = {"test", "testing", "val", "valid", "validation"}  # `train` may be what the video shows

Span = tuple[Any, Any]  # as written


@dataclass
class RowReader:
    names: Names
    notes: Notes
    skip_bad: bool
    bad: list[str] = field(default_factory=list)  # segments that end before they start
    like_splits: Notes = field(default_factory=Notes)  # worth saying only if splits have to be drawn
    read_keys: set[str] = field(default_factory=set)  # that captions came from

    def entries(self, rows: Iterator[Row]) -> list[Entry]:
        """Those of one file."""
        found: list[tuple[Entry, str | None]] = []
        unanswered, has_answers = [], False
        for row in (inner for outer in rows for inner in self._flat(outer)):
            found += (own := list(self._entries(row)))
            self.read_keys.update(keys := self.names.caption_keys(row.keys))
            if keys[0] in known.REQUEST:
                unanswered += own
            elif not set(row.keys).isdisjoint(known.REQUEST):
                has_answers = True
        for entry, _ in unanswered if has_answers and not self.names.captions else ():
            entry.captions = []  # Its answer is null, and the request is no caption.
        cut = [(entry, key) for entry, key in found if key]
        # A file that has several segments is the whole video.
        if len({entry.video for entry, _ in cut}) == len({(entry.video, entry.start, entry.end) for entry, _ in cut}):
            for entry, key in cut:
                entry.start = entry.end = None
                self.notes.add(
                    entry.where,
                    f"`{key}` is not used, because these rows name clips that are already cut from a longer video. "
                    "If the files are whole, give the times as `start` and `end`.",
                )
        return [entry for entry, _ in found]

    def _flat(self, row: Row) -> Iterator[Row]:
        """A video's list of captioned objects becomes a row for each."""
        row = plain_row(row, self.notes)
        keys = self.names.caption_keys(row.keys)
        key = keys[0] if keys else inner_rows_key(row.cells, self.names)
        if not keys and key is None and row.cells.get("annotations") == []:
            yield Row(row.where, row.cells | dict.fromkeys(self.names.captions or ["caption"], ""), split=row.split)
            return
        if key is None or not first_object(items := listed(row.cells.get(key), row.where)):
            if keys and not row.columns and (inner := inner_rows_key(row.cells, Names())):
                self.notes.add(row.where, f"the captions in `{inner}` are not used, since the row has its own.")
            yield row
            return
        video_key = self.names.video_key(row.keys)
        shared = {name: cell for name, cell in row.cells.items() if not known.LIKE_CAPTIONS.fullmatch(name)}
        shared.pop(key, None)
        for number, item in enumerate(items, 1):
            where = f"{row.where}, {key} item {number}"
            cells = fields.parse_object(item, where)
            if video_key:
                cells = {name: cell for name, cell in cells.items() if name not in ("id", "name", video_key)}
            if key in keys and not self.names.caption_keys(cells):
                text = fields.first_of(cells, (*known.INNER_CAPTION, *Names().caption_keys(cells)))
                cells |= {} if text is None else {key: text}
            has_times = spans_of(Row(where, cells), 1)[1]
            inherited = {n: cell for n, cell in shared.items() if not (has_times and known.LIKE_TIMES.fullmatch(n))}
            yield Row(where, inherited | cells, split=row.split)

    def _entries(self, row: Row) -> Iterator[tuple[Entry, str | None]]:
        """Each with the key of its times, if those may belong to a longer video."""
        where, cells, keys = row.where, row.cells, row.keys
        video_key, caption_keys = self.names.video_key(keys), self.names.caption_keys(keys)
        if not video_key or not caption_keys:
            raise self.names.refusal(row)
        written = _one_video(cells.get(video_key), where)
        video = video_name(written, where)
        given = fields.first_of(cells, [key for key in known.ID if key not in caption_keys])
        if not isinstance(transcript := cells.get("transcript", ""), str):
            raise UserError(f"{where}: the transcript must be text, not {fields.quoted(transcript)}. Mend that row.")
        captions = [caption for key in caption_keys for caption in _captions(cells.get(key), where)]
        times_key, spans = spans_of(row, len(captions))
        split = _split(row)
        self._note_unused(row, caption_keys, spans, bool(split))
        for (start, end), texts in paired(spans, captions, where):
            if segment := self._segment(start, end, video, where):
                entry = Entry(
                    id=video if given is None else video_name(given, where),
                    video=video,
                    where=where,
                    captions=[caption for text in texts for caption in fields.parse_captions(text, where)],
                    split=split,
                    start=segment[0],
                    end=segment[1],
                    transcript=fields.collapse_whitespace(transcript) or None,
                    written=str(written),
                )
                yield entry, times_key if spans and may_be_cut(row, video_key, times_key) else None

    def _segment(self, start: Any, end: Any, video: str, where: str) -> tuple[float | None, float | None] | None:
        """ActivityNet Captions, as published, has segments that end before they start."""
        first, last = fields.parse_seconds(start, where), fields.parse_seconds(end, where)
        try:
            return fields.parse_segment(first, last, where)
        except UserError as error:
            if not self.skip_bad:
                raise UserError(f"{error} Or pass --skip-bad to leave it out.") from None
        self.bad.append(f"{video} from {first or 0:g} to {last:g} s")
        return None

    def _note_unused(self, row: Row, caption_keys: Keys, spans: list[Span], has_split: bool) -> None:
        where, keys = row.where, row.keys
        others = [key for key in keys_like(known.LIKE_CAPTIONS, keys) if key not in caption_keys]
        if others and not self.names.captions:
            note = f"captions are read from {_shown(caption_keys)}, not {_shown(others)}. --caption-column chooses."
            self.notes.add(where, note)
        nested = tuple(fields.plain_key(key) for cell in row.cells.values() if isinstance(cell, dict) for key in cell)
        filled = (*row.cells, *nested)
        if not spans and (unused := keys_like(known.LIKE_TIMES, filled)):
            note = (
                f"{_shown(unused)} looks like times, but is not used. For segments, give `start` and `end` in seconds."
            )
            self.notes.add(where, note)
        if "duration" in row.cells and spans and spans[0][1] is None:
            self.notes.add(where, "`duration` is not used, so a segment runs to the video's end. Give `end` instead.")
        if not has_split:
            valued = (key for key, cell in row.cells.items() if isinstance(cell, str) and cell.lower() in _SPLIT_VALUES)
            for key in (*keys_like(known.LIKE_SPLITS, (*keys, *nested)), *valued):
                if key in nested or key not in (*known.SPLIT, *caption_keys, self.names.video_key(keys), *known.ID):
                    note = f"`{key}` looks like a split, but is not used. Call it `split`, with train, val or test."
                    self.like_splits.add(where, note)


def _shown(keys: Iterable[str]) -> str:
    return fields.some_of([f"`{key}`" for key in keys], 4)


def _split(row: Row) -> str | None:
    value = fields.first_of(row.cells, known.SPLIT)
    split = named_split(value) or fields.parse_split(value, row.where)
    if split and row.split and split != row.split:
        raise UserError(f"{row.where}: its split is {split}, but it stands under {row.split}. Keep one of them.")
    return split or row.split or named_split(fields.first_of(row.cells, known.MAYBE_SPLIT))


def _captions(value: Any, where: str) -> list[Any]:
    """With the empty ones, which keep their place among the segments. `[1]` and `[music]` are text."""
    items = listed(value, where)
    if isinstance(value, str) and not all(isinstance(item, str | list | None) for item in items):
        return [value]
    return items if isinstance(items, list) else [value]


def _one_video(value: Any, where: str) -> Any:
    """A list holds one video, or the frames in one folder."""
    items = listed(value, where)
    if not isinstance(items, list) or not items or not all(isinstance(item, str) for item in items):
        return value
    if all(re.search(r"\.(jpe?g|png|bmp)$", item, re.IGNORECASE) for item in items):
        items = list({posixpath.dirname(item.replace("\\", "/")) for item in items})
    if len(items) > 1:
        raise UserError(f"{where}: the row names {len(items)} videos. Give each its own row.")
    return items[0]


def spans_of(row: Row, captions: int) -> tuple[str | None, list[Span]]:
    """The key that gives times, and those times. A `timestamp` that is a date or an instant gives none."""
    start, end = _time(row, known.START, known.MAYBE_START), _time(row, known.END, known.MAYBE_END)
    if isinstance(start, list) and isinstance(end, list):
        if len(start) != len(end):
            raise UserError(f"{row.where}: {len(start)} starts but {len(end)} ends. Give each segment both.")
        return "start", list(zip(start, end, strict=True))
    if start is not None or end is not None:
        return "starttime" if "starttime" in row.cells else "start", [(start, end)]
    for key in known.SPAN:
        value = listed(row.cells.get(key), row.where)
        # Two timestamps for two captions are an instant for each.
        if (pair := time_pair(value)) and not (key == "timestamps" and captions == 2):
            return key, [pair]
        if isinstance(value, list) and any(pairs := [time_pair(item) for item in value]):
            are_shots = captions == 1 < len(pairs) or (key == "segments" and captions != len(pairs) > 1)
            if are_shots and key != "relevantwindows":
                continue  # captions of the whole video, beside its shots
            if None in pairs:
                raise UserError(f"{row.where}: each item of `{key}` must be [start, end]. Mend that row.")
            return key, [pair for pair in pairs if pair]
    return None, []


def _time(row: Row, keys: tuple[str, ...], maybe: tuple[str, ...]) -> Any:
    if (value := fields.first_of(row.cells, keys)) is not None:
        return listed(value, row.where)
    return value if is_time(value := fields.first_of(row.cells, maybe)) else None


def paired(spans: list[Span], captions: list[Any], where: str) -> list[tuple[Span, list[Any]]]:
    if len(spans) <= 1 or len(captions) <= 1:
        return [(span, captions) for span in spans or [(None, None)]]
    if len(spans) != len(captions):
        raise UserError(f"{where}: {len(spans)} segments but {len(captions)} captions. Give each segment one.")
    return [(span, [caption]) for span, caption in zip(spans, captions, strict=True)]


def may_be_cut(row: Row, video_key: str, times_key: str | None) -> bool:
    """Whether the row looks like those that name a clip's own file, and its times in the video it was cut from."""
    keys = set(row.keys)
    if times_key == "starttime":
        return {"url", "category", "videoid"} <= keys  # MSR-VTT
    names_origin = bool(keys.intersection(known.CUT_FROM)) or {"clipid", "videoid"} <= keys
    return times_key in known.SPAN and video_key in (*known.FILE, "clippath") and names_origin
