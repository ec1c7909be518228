"""Clips as the annotations describe them, before they are matched to files."""

import logging
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from mams_patches.data import fields
from mams_patches.errors import UserError

log = logging.getLogger(__name__)

# What a spreadsheet makes of an id that starts with `-`, or of a long number.
_SPREADSHEET_DAMAGE = re.compile(r"#(NAME\?|REF!|VALUE!|N/A)|\d[.,]\d+E\+\d+")


@dataclass(slots=True)
class Entry:
    id: str
    video: str  # the file's name without its extension, perhaps with folders; segments share one
    where: str
    captions: list[str] = field(default_factory=list)
    split: str | None = None
    start: float | None = None
    end: float | None = None
    transcript: str | None = None
    aliases: tuple[str, ...] = ()  # other names that the file may have
    written: str = ""  # the video as the annotation names it


@dataclass(frozen=True)
class Annotations:
    entries: list[Entry]
    unlisted: list[str] = field(default_factory=list)  # ids left out because no split has them
    bad: list[str] = field(default_factory=list)  # segments left out because of their times
    notes: list[str] = field(default_factory=list)  # on what was not used
    is_drawn: bool = False  # whether the splits are random


class Splits:
    """The split of each video. No video may have two."""

    def __init__(self) -> None:
        self.by_video: dict[str, str] = {}
        self._places: dict[str, str] = {}

    def put(self, video: str, split: str | None, where: str) -> None:
        if split is None:
            return
        first = self.by_video.setdefault(video, split)
        place = self._places.setdefault(video, where)
        if first != split:
            raise UserError(
                f"{where}: the video {video} is in {split}, but also in {first} ({place}). Keep it in one split."
            )


def video_name(value: Any, where: str) -> str:
    name = fields.parse_id(value, where)
    if _SPREADSHEET_DAMAGE.fullmatch(name):
        raise UserError(f"{where}: a spreadsheet has turned this id into {name}. Import that column as text.")
    return fields.without_extension(name.replace("\\", "/").removeprefix("./").rstrip("/") or name)


def first_of_each(files: Iterable[tuple[str, Iterable[Entry]]]) -> list[Entry]:
    """Published sets come in several editions. Adding two together would count each reference twice."""
    kept: dict[str, Entry] = {}
    for name, entries in files:
        known = 0
        for entry in entries:
            first = kept.setdefault(entry.id, entry)
            if first is not entry and first.captions:
                known += 1
            elif first is not entry:
                first.captions = entry.captions
        if known:
            log.warning("%s: %d clips have captions in an earlier file too. The earlier ones are kept.", name, known)
    return list(kept.values())


def json_list(document: dict[str, Any], key: str, name: str) -> Iterable[tuple[str, dict[str, Any]]]:
    """The objects in one of a document's lists, each with its place."""
    if not isinstance(items := document.get(key), list):
        raise UserError(f"{name}: no `{key}` list. Give the annotation file as its authors publish it.")
    for number, item in enumerate(items, 1):
        where = f"{name}, {key} item {number}"
        yield where, fields.parse_object(item, where)
