"""MSVD: `AllVideoDescriptions.txt`, the multilingual corpus csv, or `vidN` files with their mapping."""

import logging
import re
from collections.abc import Collection, Iterable, Iterator
from itertools import permutations

from mams_patches.data import fields
from mams_patches.data.tables import Table, find_table
from mams_patches.data.text_files import TextFile
from mams_patches.errors import UserError
from mams_tools.prepare.annotation_files import AnnotationFile
from mams_tools.prepare.entries import Annotations, Entry, first_of_each, video_name
from mams_tools.prepare.split_lists import SplitLists

log = logging.getLogger(__name__)

CLIPS, LAST_TRAIN, LAST_VAL = 1970, 1200, 1300
_NUMBERED = re.compile(r"vid(\d{1,9})")
_CLIP_NAME = re.compile(r"[\w-]+_\d+_\d+")  # YouTube id, start, end
_CORPUS_COLUMNS = {"videoid", "start", "end", "description"}

Row = tuple[str, str, str]  # place, id, text


def read(sources: Iterable[AnnotationFile], files_on_disk: Collection[str]) -> Annotations:
    lists, pairs, captions = SplitLists(), [], []
    for source in sources:
        file = source.text()
        if table := find_table(file, _CORPUS_COLUMNS.issubset):
            captions.append((file.name, list(_corpus_rows(table))))
            continue
        rows = list(_text_rows(file))
        if not any(text for _, _, text in rows):
            lists.read(file)
        elif all(_is_pair(name, fields.without_extension(text)) for _, name, text in rows):
            pairs += rows
        else:
            captions.append((file.name, rows))
    mapping = _mapping(pairs)
    entries = first_of_each((name, _entries(rows, mapping)) for name, rows in captions)
    numbers = _official_numbers(entries, files_on_disk)
    for entry in entries:
        if (number := numbers.get(entry.id)) is not None and 1 <= number <= CLIPS:
            entry.split = "train" if number <= LAST_TRAIN else "val" if number <= LAST_VAL else "test"
    annotations = lists.apply(entries)
    if any(entry.split for entry in annotations.entries):
        unlisted = [entry.id for entry in annotations.entries if not entry.split]
        return Annotations([entry for entry in annotations.entries if entry.split], annotations.unlisted + unlisted)
    if entries:
        log.warning(
            "These are %d clips, not MSVD's %d, so they get no split. For one, add youtube_mapping.txt or split lists.",
            len(entries),
            CLIPS,
        )
    return annotations


def _mapping(pairs: Iterable[Row]) -> dict[str, str]:
    """From a clip's own name to its `vidN`, and back."""
    mapping: dict[str, str] = {}
    for where, first, second in pairs:
        for name, other in permutations((first, fields.without_extension(second))):
            if mapping.setdefault(name, other) != other:
                raise UserError(f"{where}: {name} is mapped to both {mapping[name]} and {other}. Keep one.")
    return mapping


def _is_pair(first: str, second: str) -> bool:
    return any(_CLIP_NAME.fullmatch(a) and _NUMBERED.fullmatch(b) for a, b in permutations((first, second)))


def _entries(rows: Iterable[Row], mapping: dict[str, str]) -> Iterable[Entry]:
    entries: dict[str, Entry] = {}
    for where, name, text in rows:
        clip = mapping.get(name, name) if _NUMBERED.fullmatch(name) else name
        if clip not in entries:
            entries[clip] = Entry(clip, clip, where, aliases=(mapping[clip],) if clip in mapping else ())
        entries[clip].captions += fields.parse_captions(text, where)
    return entries.values()


def _official_numbers(entries: list[Entry], files_on_disk: Collection[str]) -> dict[str, int]:
    """Each clip's N in `vidN`, which is its rank among the 1970 names in byte order."""
    numbers = {
        entry.id: int(found[1])
        for entry in entries
        for name in (entry.id, *entry.aliases)
        if (found := _NUMBERED.fullmatch(name))
    }
    # The corpus csv lists clips that were never released, and then only the videos tell which are the 1970.
    for names in ([entry.id for entry in entries], [name for name in files_on_disk if _CLIP_NAME.fullmatch(name)]):
        if not numbers and len(names) == CLIPS:
            numbers = {name: rank for rank, name in enumerate(sorted(names), 1)}
    return numbers


def _corpus_rows(table: Table) -> Iterator[Row]:
    foreign = 0
    for where, row in table.rows():
        if "language" in table.columns and fields.plain_key(row.get("language", "")) != "english":
            foreign += 1
            continue
        start, end = (fields.parse_seconds(row.get(key), where) for key in ("start", "end"))
        if start is None or end is None:
            raise UserError(f"{where}: Start or End is empty, and a clip's name needs both. Mend that row.")
        yield where, f"{video_name(row.get('videoid'), where)}_{int(start)}_{int(end)}", row.get("description", "")
    if foreign:
        log.info("%s: left out %d rows whose Language is not English.", table.file.name, foreign)


def _text_rows(file: TextFile) -> Iterator[Row]:
    started, title = False, None
    for number, line in file.lines():
        words = line.split(None, 1)
        if not words or (words[0].startswith("#") and words[0] != "#NAME?"):
            continue
        name = video_name(words[0], where := file.where(number))
        if _CLIP_NAME.fullmatch(name) or _NUMBERED.fullmatch(name):
            started = True
            yield where, name, words[1].strip() if len(words) > 1 else ""
        elif started:
            raise _not_a_clip(where, name)
        else:
            title = title or (where, name)
    if title and not started and not find_table(file, lambda columns: columns == ["videoid"]):
        raise _not_a_clip(*title)


def _not_a_clip(where: str, name: str) -> UserError:
    return UserError(
        f"{where}: {fields.quoted(name)} is not an MSVD clip name such as vid12 or YOUTUBEID_5_15. "
        "Start each line with one, or use `mams prepare custom`."
    )
