"""Anyone's own captions: csv, tsv, json or jsonl."""

import hashlib
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from mams_patches.data import fields
from mams_patches.data.text_files import TextFile
from mams_patches.errors import UserError
from mams_tools.prepare.entries import Annotations, Entry, Splits, json_list, video_name
from mams_tools.prepare.sources import Source, split_in_name
from mams_tools.prepare.tables import find_table

# Each in order of preference, as plain keys.
_VIDEO = ("video", "videopath", "videofile", "videoname", "filename", "file", "filepath", "path", "videoid", "imageid")
_ID = ("id", "clipid", "clip", "name")
_CAPTION = tuple(re.compile(name + r"s?\d*") for name in ("caption", "sentence", "description", "text"))
_SPLIT = ("split", "subset", "set")
_START = ("start", "starttime", "starts", "startsec", "startseconds")
_END = ("end", "endtime", "ends", "endsec", "endseconds")
_ROW_LISTS = ("annotations", "data", "clips", "videos", "rows", "items", "records")

Rows = Iterator[tuple[str, dict[str, Any]]]


def read(sources: Iterable[Source], val_share: float, test_share: float, seed: int) -> Annotations:
    files = [source.text() for source in sources]
    # A lone `test.csv` is more likely someone's trial than a test split.
    named_after_splits = len(files) > 1 and all(split_in_name(file.name) for file in files)
    rows = [
        _entry(row, where, split_in_name(file.name) if named_after_splits else None)
        for file in files
        for where, row in (_json_rows(file) if file.looks_like_json() else _table_rows(file))
    ]
    _restore_whole_numbers(rows)
    splits = Splits()
    for row in rows:
        splits.put(row.video, row.split, row.where)
    entries = _merge_rows(rows)
    captioned = [entry for entry in entries if entry.captions]
    by_video = splits.by_video or _seeded_split({entry.video for entry in captioned}, val_share, test_share, seed)
    for entry in captioned:
        if entry.video not in by_video:
            raise UserError(f"{entry.where}: {entry.video} has no split, though others do. Give all one, or none.")
        entry.split = by_video[entry.video]
    return Annotations(entries)


def _seeded_split(videos: set[str], val_share: float, test_share: float, seed: int) -> dict[str, str]:
    """Ordered by a hash, so that the split depends on neither the order of rows nor the Python version."""
    if val_share + test_share > 1:
        raise UserError("--val-share and --test-share add up to more than 1. Lower them.")
    order = sorted(videos, key=lambda video: hashlib.sha256(f"{seed}:{video}".encode()).digest())
    least = 1 if len(order) >= 3 else 0
    test, val = (max(least, round(share * len(order))) if share else 0 for share in (test_share, val_share))
    return {video: "test" if n < test else "val" if n < test + val else "train" for n, video in enumerate(order)}


def _caption_keys(keys: Iterable[str]) -> list[str]:
    """`caption`, or `caption1`, `caption2` and so on. A `description` beside them is something else."""
    return next((found for pattern in _CAPTION if (found := list(filter(pattern.fullmatch, keys)))), [])


def _entry(row: dict[str, Any], where: str, file_split: str | None) -> Entry:
    video = video_name(fields.first_of(row, _VIDEO + _ID), where)
    start, end = fields.parse_segment(fields.first_of(row, _START), fields.first_of(row, _END), where)
    if not isinstance(transcript := row.get("transcript", ""), str):
        raise UserError(f"{where}: the transcript must be text, not {fields.quoted(transcript)}. Mend that row.")
    return Entry(
        id=video if (given := fields.first_of(row, _ID)) is None else video_name(given, where),
        video=video,
        where=where,
        captions=[caption for key in _caption_keys(row) for caption in fields.parse_captions(row[key], where)],
        split=fields.parse_split(fields.first_of(row, _SPLIT), where) or file_split,
        start=start,
        end=end,
        transcript=fields.collapse_whitespace(transcript) or None,
    )


def _restore_whole_numbers(rows: list[Entry]) -> None:
    """pandas writes the ids 1, 2, 3 as 1.0, 2.0, 3.0 once their column has a gap."""
    for attribute in ("id", "video"):
        if all(re.fullmatch(r"\d+[.,]0+", getattr(row, attribute)) for row in rows):
            for row in rows:
                setattr(row, attribute, re.split("[.,]", getattr(row, attribute))[0])


def _merge_rows(rows: list[Entry]) -> list[Entry]:
    """Rows with one video and segment are one clip. An `id` column names it unless it numbers the rows."""
    clips: dict[tuple[str, float, float | None], Entry] = {}
    ids_name_clips = True
    for row in rows:
        clip = clips.setdefault((row.video, row.start or 0, row.end), row)
        if clip is not row:
            ids_name_clips = ids_name_clips and clip.id == row.id
            clip.captions += row.captions
            clip.transcript = clip.transcript or row.transcript
    entries = list(clips.values())
    if not ids_name_clips or len({entry.id for entry in entries}) < len(entries):
        numbered = len({entry.video for entry in entries}) < len(entries)
        seen: Counter[str] = Counter()
        for entry in entries:
            entry.id = f"{entry.video}_{seen[entry.video]}" if numbered else entry.video
            seen[entry.video] += 1
    return entries


def _table_rows(file: TextFile) -> Rows:
    table = find_table(file, lambda columns: bool(_caption_keys(columns) and set(columns) & {*_VIDEO, *_ID}))
    if table is None:
        raise UserError(
            f"{file.name} has no header with a video column and a caption column. Start it with `video,caption`."
        )
    # One choice of columns for all rows, so that an empty cell is not filled from a neighbour.
    video = next(key for key in _VIDEO + _ID if key in table.columns)
    others = {key for key in table.columns if _caption_keys([key])} - set(_caption_keys(table.columns))
    for where, row in table.rows():
        yield where, {key: cell for key, cell in row.items() if key not in others} | {"video": row.get(video, "")}


def _json_rows(file: TextFile) -> Rows:
    records = file.json_records()
    if len(records) == 1 and isinstance(whole := records[0][1], dict):
        document = fields.parse_object(whole, file.name)
        if fields.first_of(document, _VIDEO + _ID) is None or not _caption_keys(document):
            yield from _document_rows(whole, document, file.name)
            return
    for where, record in records:
        yield where, _with_captions(fields.parse_object(record, where), where)


def _document_rows(whole: dict[str, Any], document: dict[str, Any], name: str) -> Rows:
    """A list of rows under a key, as in COCO's format, or a map from each video to its captions."""
    for key in _ROW_LISTS:
        if isinstance(items := document.get(key), list) and items and isinstance(items[0], dict):
            images = json_list(document, "images", name) if "images" in document else ()
            files = {str(image.get("id")): image["filename"] for _, image in images if "filename" in image}
            for where, row in json_list(document, key, name):
                if "imageid" in row:
                    row |= {"id": row["imageid"], "video": files.get(str(row["imageid"]), row["imageid"])}
                yield where, _with_captions(row, where)
            return
    for video, value in whole.items():
        where = f"{name}, video {video}"
        row = fields.parse_object(value, where) if isinstance(value, dict) else {"captions": value}
        yield where, _with_captions({"id": video} | row, where)


def _with_captions(row: dict[str, Any], where: str) -> dict[str, Any]:
    if not _caption_keys(row):
        raise UserError(f"{where}: no `caption` or `captions`. Give every row one.")
    return row
