"""The segments that a row gives, and which captions go with each."""

from typing import Any

from mams_patches.data import fields
from mams_patches.data.cells import is_time, listed, time_pair
from mams_patches.errors import UserError
from mams_tools.prepare.custom.names import CUT_FROM, END, FILE, MAYBE_END, MAYBE_START, SPAN, START, Row

Span = tuple[Any, Any]  # as written


def spans_of(row: Row, captions: int) -> tuple[str | None, list[Span]]:
    """The key that gives times, and those times. A `timestamp` that is a date or an instant gives none."""
    start, end = _time(row, START, MAYBE_START), _time(row, END, MAYBE_END)
    if isinstance(start, list) and isinstance(end, list):
        if len(start) != len(end):
            raise UserError(f"{row.where}: {len(start)} starts but {len(end)} ends. Give each segment both.")
        return "start", list(zip(start, end, strict=True))
    if start is not None or end is not None:
        return "starttime" if "starttime" in row.cells else "start", [(start, end)]
    for key in SPAN:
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
    names_origin = bool(keys.intersection(CUT_FROM)) or {"clipid", "videoid"} <= keys
    return times_key in SPAN and video_key in (*FILE, "clippath") and names_origin
