"""Data sets whose keys mean something of their own. Each is known by its keys, and rewritten as a plain row."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from mams_patches.data import fields
from mams_patches.data.cells import listed, time_pair
from mams_patches.errors import UserError
from mams_tools.prepare.custom.documents import first_object
from mams_tools.prepare.custom.names import CHAT, Notes, Row

_DIDEMO_SECONDS = 5
_ANSWERERS = {"gpt", "assistant", "model", "bot", "ai"}


def _charades(row: Row, notes: Notes) -> dict[str, Any]:
    text = listed(row.cells.get("descriptions"), row.where)
    return {"descriptions": text.split(";") if isinstance(text, str) else text}


def _didemo(row: Row, notes: Notes) -> dict[str, Any]:
    """Several people each chose the first and last of the video's five-second parts."""
    votes = Counter(_number_pairs(row, "times"))
    if not votes:
        return {}
    [((first, last), _)] = votes.most_common(1)
    notes.add(row.where, "`times` is read as DiDeMo's votes on five-second parts, and the commonest vote is taken.")
    return {"start": first * _DIDEMO_SECONDS, "end": (last + 1) * _DIDEMO_SECONDS}


def _tacos(row: Row, notes: Notes) -> dict[str, Any]:
    pairs, rate = _number_pairs(row, "timestamps"), fields.parse_seconds(row.cells.get("fps"), row.where)
    if not pairs or not rate or "duration" in row.cells or not all(isinstance(n, int) for pair in pairs for n in pair):
        return {}
    notes.add(row.where, "`timestamps` beside `fps` and `num_frames` is read as frame numbers, as in TACoS.")
    return {"timestamps": [[round(frame / rate, 3) for frame in pair] for pair in pairs]}


def _sharegpt4video(row: Row, notes: Notes) -> dict[str, Any]:
    """The caption numbered -1 is of the whole video. The others tell what changes at each key frame."""
    items = listed(row.cells.get("captions"), row.where)
    if not isinstance(items, list):
        return {}
    whole = [item.get("content") for item in items if isinstance(item, dict) and str(item.get("idx")) == "-1"]
    return {"captions": whole, "keyframe": []} if whole else {}  # the second marks its videos as already cut


def _chat(row: Row, notes: Notes) -> dict[str, Any]:
    """The first answer is the caption. Later ones answer questions about details."""
    key = next(key for key in CHAT if key in row.keys)
    if not first_object(turns := listed(row.cells.get(key), row.where)):
        return {}
    answers, found = [], {}
    for turn in (fields.parse_object(turn, row.where) for turn in turns):
        content = fields.first_of(turn, ("value", "content", "text"))
        parts = [
            p if isinstance(p, dict) else {"text": p} for p in (content if isinstance(content, list) else [content])
        ]
        for part in parts:
            if part.get("type") == "video" and (video := fields.first_of(part, ("video", "path", "url"))):
                found["vid"] = video.removeprefix("file://") if isinstance(video, str) else video
        if str(fields.first_of(turn, ("from", "role"))).strip().lower() in _ANSWERERS:
            answers.append(" ".join(part["text"] for part in parts if isinstance(part.get("text"), str)))
    if len(answers) > 1:
        notes.add(row.where, "only the first answer of a conversation is taken as its caption.")
    return found | {key: answers[:1]}


_CONVENTIONS: tuple[tuple[set[str], Callable[[Row, Notes], dict[str, Any]]], ...] = (
    ({"script", "descriptions"}, _charades),
    ({"actions", "descriptions", "scene"}, _charades),
    *(({"times", mark}, _didemo) for mark in ("numsegments", "dllink", "annotationid")),
    ({"timestamps", "fps", "numframes"}, _tacos),
    *(({key}, _chat) for key in CHAT),
    ({"captions"}, _sharegpt4video),
)


def plain_row(row: Row, notes: Notes) -> Row:
    keys = set(row.keys)
    for marks, rewrite in _CONVENTIONS:
        if marks <= keys and (changes := rewrite(row, notes)):
            columns = row.columns and tuple(dict.fromkeys((*row.columns, *changes)))
            return Row(row.where, row.cells | changes, columns, row.split)
    return row


def _number_pairs(row: Row, key: str) -> list[tuple[Any, Any]]:
    value = listed(row.cells.get(key), row.where)
    pairs = [pair for item in value if (pair := time_pair(item))] if isinstance(value, list) else []
    if not all(isinstance(number, int | float) for pair in pairs for number in pair):
        raise UserError(f"{row.where}: `{key}` must hold pairs of numbers, not {fields.quoted(value)}. Mend that row.")
    return pairs
