"""Predictions and references in the files that `mams score` takes."""

import logging
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mams_patches.data import fields
from mams_patches.data.cells import is_time, listed, time_pair, unguarded
from mams_patches.data.manifest import Clip, check_format, parse_manifest
from mams_patches.data.matching import ClipFinder
from mams_patches.data.tables import find_table
from mams_patches.data.text_files import TextFile
from mams_patches.errors import UserError

log = logging.getLogger(__name__)

# Plain keys, in order of preference. COCO's `id` numbers the caption, so `image_id` comes first.
_VIDEO_KEYS = ("video", "videopath", "videofile", "videoname", "filename", "file", "filepath", "path", "vid")
_ID_KEYS = ("imageid", "videoid", "id", "clipid", *_VIDEO_KEYS, "clip", "name")
# Beside one of these, `caption` is the reference.
_PREDICTED_KEYS = (
    *("predcaption", "predictedcaption", "generatedcaption", "generatedtext"),
    *("prediction", "predictions", "pred", "preds", "hypothesis", "hyp"),
)
_MAYBE_PREDICTED_KEYS = ("output", "response")
_CAPTION_KEYS = (*_PREDICTED_KEYS, "caption", "captions", "sentence", *_MAYBE_PREDICTED_KEYS, "text")
_ROW_LISTS = ("captions", "predictions", "results", "annotations", "data")

Rows = Iterator[tuple[str, dict[str, Any]]]


@dataclass(frozen=True)
class Predictions:
    captions: dict[str, str]
    small_share: float | None  # of the rows that name a module


def read_predictions(path: Path, references: Sequence[Clip] = ()) -> Predictions:
    """The captions, under the ids of the references that they match."""
    file, finder = TextFile.read(path), ClipFinder(references)
    captions: dict[str, str] = {}
    places: dict[str, str] = {}
    modules: list[str] = []
    notes: dict[str, str] = {}
    rows = list(_json_rows(file) if file.looks_like_json() or not file.text.strip() else _table_rows(file))
    predicted = _predicted_key([row for _, row in rows])
    for where, row in rows:
        if (key := predicted or _caption_key(row)) is None:
            raise UserError(f'{where}: no `caption`. Write each prediction as {{"id": ..., "caption": ...}}.')
        if key != "caption" and "caption" in row:
            notes.setdefault(f"`{key}` is scored, and `caption` beside it is taken for the reference.", str(path))
        for other in (other for other in _MAYBE_PREDICTED_KEYS if other in row and key == "caption"):
            notes.setdefault(f"`caption` is scored, and not `{other}`. To score that, call it `pred`.", str(path))
        name = fields.parse_id(fields.first_of(row, _ID_KEYS), where)
        video = fields.first_of(row, _VIDEO_KEYS)
        video = video if isinstance(video, str) and "\0" not in video else None
        clip = name if name in finder.ids else finder.find(name, video, *_times(row, where), where)
        if video and name in finder.ids and (of_video := finder.ids_of(video)) and name not in of_video:
            notes.setdefault("the id and the video name different clips, and the id counts.", where)
        if clip in captions:
            raise UserError(f"{where}: the id {clip} is repeated ({places[clip]}). Keep one prediction for each clip.")
        captions[clip], places[clip] = _one_caption(row.get(key, ""), where), where
        if "module" in row:
            modules.append(str(row["module"]).strip().lower())
    if not captions:
        raise UserError(f"{path} has no predictions. Write one a line, with `id` and `caption`.")
    for note, where in notes.items():
        log.warning("%s: %s", where, note)
    return Predictions(captions, sum(name.startswith("small") for name in modules) / len(modules) if modules else None)


def _predicted_key(rows: Sequence[dict[str, Any]]) -> str | None:
    """One for the whole file, so that a row whose prediction failed is not scored by its reference."""
    for key in _PREDICTED_KEYS:
        values = [row[key] for row in rows if key in row]
        filled = [value for value in values if value != ""]
        if values and not (filled and all(map(is_time, filled))):  # Numbers are classes or scores.
            return key
    return None


def _caption_key(row: dict[str, Any]) -> str | None:
    present = sorted((key for key in _CAPTION_KEYS if key in row), key=_PREDICTED_KEYS.__contains__)
    return next((key for key in present if isinstance(row[key], str | list)), present[0] if present else None)


def _one_caption(value: Any, where: str) -> str:
    items = listed(value, where)
    if not isinstance(items, list) or not all(isinstance(item, str) for item in items):
        return fields.parse_caption(value, where)
    if len(items) > 1:
        raise UserError(f"{where}: {len(items)} captions for one clip. Keep one prediction for each clip.")
    return fields.parse_caption("".join(items), where)


def _times(row: dict[str, Any], where: str) -> tuple[float | None, float | None]:
    pair = time_pair(listed(fields.first_of(row, ("timestamp", "segment")), where))
    start, end = pair or (fields.first_of(row, (key, f"{key}time")) for key in ("start", "end"))
    return fields.parse_seconds(start, where), fields.parse_seconds(end, where)


def _table_rows(file: TextFile) -> Rows:
    table = find_table(file, lambda columns: bool({*columns} & {*_ID_KEYS} and {*columns} & {*_CAPTION_KEYS}))
    if table is None:
        raise UserError(f"{file.name} is neither JSON nor a table with ids and captions. Start it with `id,caption`.")
    # An empty cell is an empty prediction or a missing id, and is not filled from a neighbour.
    chosen = {next(key for key in keys if key in table.columns): "" for keys in (_ID_KEYS, _CAPTION_KEYS)}
    return ((where, chosen | unguarded(row)) for where, row in table.rows())


def _json_rows(file: TextFile) -> Rows:
    records = file.json_records()
    if len(records) == 1 and isinstance(whole := records[0][1], dict):
        records = _unwrapped(whole, records[0][0], file.name)
    for where, record in records:
        row = _row(record, where)
        check_format(row, where)
        yield where, row


def _row(record: Any, where: str) -> dict[str, Any]:
    """A prediction that is null is an empty one."""
    row = fields.parse_object(record, where)
    return {key: "" for key in map(fields.plain_key, record) if key in _PREDICTED_KEYS} | row


def _unwrapped(whole: dict[str, Any], where: str, name: str) -> list[tuple[str, Any]]:
    """The rows in an object: under a key such as `captions`, itself as one row, or a map from id to prediction."""
    document = fields.parse_object(whole, where)
    for key in _ROW_LISTS:
        items = document.get(key)
        if isinstance(items, dict) and not _caption_key(fields.parse_object(items, where)):
            check_format(document, where)
            return _unwrapped(items, where, name)
        if isinstance(items, list) and all(isinstance(item, dict) for item in items):
            check_format(document, where)
            return [(f"{name}, {key} item {number}", item) for number, item in enumerate(items, 1)]
    if document.keys() & {*_ID_KEYS, "caption"}:
        return [(where, whole)]
    records: list[tuple[str, Any]] = []
    for clip, value in whole.items():
        place = f"{name}, id {fields.quoted(clip)}"
        is_objects = isinstance(value, list) and value and isinstance(value[0], dict)
        for item in value if is_objects else [value]:
            row = _row(item, place) if isinstance(item, dict) else {"caption": item}
            records.append((place, row | {_ID_KEYS[0]: clip}))
    return records


def read_references(path: Path) -> list[Clip]:
    """A manifest, or a COCO caption file, whose clips have no split."""
    records = TextFile.read(path).json_records()
    document = fields.parse_object(records[0][1], records[0][0]) if len(records) == 1 else {}
    if "captions" in document or not isinstance(annotations := document.get("annotations"), list):
        return parse_manifest(records, path)
    captions: dict[str, list[str]] = {}
    for number, annotation in enumerate(annotations, 1):
        where = f"{path}, annotation {number}"
        row = fields.parse_object(annotation, where)
        clip = fields.parse_id(fields.first_of(row, ("imageid", "videoid")), where)
        captions.setdefault(clip, []).append(fields.parse_caption(row.get("caption"), where))
    if not captions:
        raise UserError(f"{path} has no annotations. Give a file with reference captions.")
    return [Clip(clip, None, tuple(texts)) for clip, texts in captions.items()]


def choose_split(clips: Sequence[Clip], predicted: Collection[str], split: str | None) -> tuple[str | None, list[Clip]]:
    """The split asked for, or else the one (or the whole file) that the predicted ids match best."""
    candidates = {name: members for name in fields.SPLITS if (members := [c for c in clips if c.split == name])}
    if split is not None:
        name = fields.parse_split(split, "--split")
        if name not in candidates:
            cure = f"Choose among {', '.join(candidates)}." if candidates else "Leave out --split."
            raise UserError(f"the references have no {name} clips. {cure}")
        return name, candidates[name]
    options: list[tuple[str | None, list[Clip]]] = [*reversed(candidates.items()), (None, list(clips))]

    def overlap(option: tuple[str | None, list[Clip]]) -> float:
        ids = {clip.id for clip in option[1]}
        return len(ids.intersection(predicted)) / len(ids.union(predicted))

    return max(options, key=overlap)
