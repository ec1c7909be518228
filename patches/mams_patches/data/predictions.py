"""Predictions and references in the files that `mams score` takes, and which clip each prediction means."""

import logging
import os
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any

from mams_patches.data import fields
from mams_patches.data.cells import is_time, listed, time_pair
from mams_patches.data.fields import some_of, without_extension
from mams_patches.data.manifest import Clip, check_format, parse_manifest
from mams_patches.data.tables import find_table, unguarded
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

_TOLERANCE_SECONDS = 0.011  # times may have been rounded to hundredths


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


class ClipFinder:
    """Finds the reference clip that a prediction means: by its id, or else by its video and times."""

    def __init__(self, clips: Sequence[Clip]) -> None:
        self.ids = {clip.id for clip in clips}
        self._by_bare_id: dict[str, list[Clip]] = defaultdict(list)
        self._by_stem: dict[str, list[Clip]] = defaultdict(list)
        for clip in clips:
            self._by_bare_id[without_extension(clip.id)].append(clip)
            for stem in {_parts(name)[0] for name in _names(clip)}:
                self._by_stem[stem].append(clip)

    def find(self, name: str, video: str | None, start: float | None, end: float | None, where: str) -> str:
        """The clip's id. A prediction that matches none keeps its name, to be reported with the other extra ones."""
        by_id = self._by_bare_id.get(without_extension(name), [])
        if len(by_id) == 1 and name != video:
            return by_id[0].id
        of_video = self._of_video(video or name) or self._of_video(name)
        found = [clip for clip in of_video if _has_times(clip, video or name, start, end)]
        if len(found) > 1:  # the whole video, and a segment from its start
            found = [clip for clip in found if (clip.end is None) == (end is None)] or found
        if not found and end is None and not (found := by_id) and of_video and start is None:
            raise UserError(
                f"{where}: {name} is a whole video, but the references are segments of it "
                f"({some_of([clip.id for clip in of_video], 3)}). Give each prediction its id, or start and end."
            )
        if len(found) > 1:
            raise UserError(
                f"{where}: {name} could be any of the clips {some_of([clip.id for clip in found], 3)}. "
                "Give the clip's id, or more of the video's path."
            )
        if found:
            return found[0].id
        return name if end is None or not self.ids else f"{name} from {start or 0:g} to {end:g} s"

    def ids_of(self, video: str) -> list[str]:
        return [clip.id for clip in self._of_video(video)]

    def _of_video(self, video: str) -> list[Clip]:
        """The clips of that very file, or else those whose path or id shares the longest ending with it."""
        parts = _parts(video)
        clips = self._by_stem.get(parts[0], [])
        if len(clips) < 2:
            return clips
        real = os.path.realpath(video)

        def likeness(clip: Clip) -> tuple[bool, int, bool]:
            shared = max(_shared_length(parts, _parts(name)) for name in _names(clip))
            if clip.video is None:
                return False, shared, False
            # A bare name says nothing of its folder, though the working folder may hold such a file.
            is_file = len(parts) > 1 and os.path.realpath(clip.video) == real
            return is_file, shared, clip.video.name == Path(video).name

        likenesses = [likeness(clip) for clip in clips]
        best = max(likenesses)
        return [clip for clip, found in zip(clips, likenesses, strict=True) if found == best]


def _names(clip: Clip) -> list[str]:
    if clip.video:
        return [clip.id, str(clip.video)]
    # Without --videos, `mams prepare` leaves the video's name only in a segment's id, VIDEO_N.
    video, _, number = clip.id.rpartition("_")
    return [clip.id, video] if video and number.isdecimal() and (clip.start or clip.end) else [clip.id]


def _parts(name: str) -> list[str]:
    """The stem, and then the folders outwards."""
    path = unicodedata.normalize("NFC", name).replace("\\", "/").rstrip("/")
    return without_extension(path).split("/")[::-1]


def _shared_length(first: list[str], second: list[str]) -> int:
    return sum(1 for _ in takewhile(bool, map(str.__eq__, first, second)))


def _has_times(clip: Clip, video: str, start: float | None, end: float | None) -> bool:
    is_named_after_clip = _parts(video)[0] == clip.id and not (clip.video and clip.video.stem == clip.id)
    if is_named_after_clip and start is None and end is None:
        return True  # such a file holds only that segment
    if abs((clip.start or 0) - (start or 0)) > _TOLERANCE_SECONDS:
        return False
    return clip.end is None or (end is not None and abs(clip.end - end) <= _TOLERANCE_SECONDS)
