"""YouCook2: the official json, UniVL's pickle of segments and transcripts, or both. A segment is a clip."""

import io
from collections.abc import Iterator
from typing import Any

import numpy as np

from mams_patches.data import fields
from mams_patches.data.text_files import TextFile
from mams_patches.errors import UserError
from mams_tools.prepare.annotation_files import AnnotationFile
from mams_tools.prepare.entries import Annotations, Entry, Splits, first_of_each, json_list, video_name
from mams_tools.prepare.safe_pickle import load_pickle
from mams_tools.prepare.split_lists import SplitLists

_NO_TRANSCRIPT = "NONE"  # UniVL's placeholder


def read(sources: Iterator[AnnotationFile]) -> Annotations:
    lists, splits, official, pickled = SplitLists(), Splits(), [], []
    for source in sources:
        if source.is_pickle:
            pickled.append((source.name, list(_pickled_entries(source))))
        elif (file := source.text()).looks_like_json():
            official.append((file.name, list(_official_entries(file, splits))))
        else:
            lists.read(file)
    if not official and not (pickled and lists.splits.by_video):
        raise UserError(
            "YouCook2 needs both captions and splits. Give youcookii_annotations_trainval.json, "
            "or UniVL's data pickle with youcookii_train.csv and youcookii_val.csv."
        )
    entries = first_of_each(official or pickled)
    transcripts = {_key(entry): entry.transcript for _, found in pickled for entry in found if entry.transcript}
    for entry in entries:
        entry.transcript = transcripts.get(_key(entry))
    if transcripts and not any(entry.transcript for entry in entries):
        raise UserError(f"no segment in {pickled[0][0]} has the video and times of an annotated one. Check the files.")
    return lists.apply(entries)


def _key(entry: Entry) -> tuple[str, float | None, float | None]:
    return entry.video, entry.start, entry.end


def _official_entries(file: TextFile, splits: Splits) -> Iterator[Entry]:
    database = fields.parse_object(file.json_document(), file.name).get("database")
    if not isinstance(database, dict):
        raise UserError(f"{file.name}: no `database` of videos. Give youcookii_annotations_trainval.json.")
    for key, value in database.items():
        place = f"{file.name}, video {key}"
        name, video = video_name(key, place), fields.parse_object(value, place)
        split = fields.parse_split(video.get("subset"), place)
        splits.put(name, split, place)
        for number, (where, step) in enumerate(json_list(video, "annotations", place)):
            segment = step.get("segment")
            if not isinstance(segment, list) or len(segment) != 2:
                raise UserError(f"{where}: `segment` must be [start, end] in seconds. Mend it.")
            entry = _entry(name, number, where, segment[0], segment[1], step.get("sentence"))
            entry.split = split
            yield entry


def _pickled_entries(source: AnnotationFile) -> Iterator[Entry]:
    for key, video in load_pickle(io.BytesIO(source.data), source.name).items():
        place = f"{source.name}, video {key}"
        columns = {name: _as_list(value) for name, value in video.items()} if isinstance(video, dict) else {}
        texts = columns.get("text", [])
        starts, ends = columns.get("start", []), columns.get("end", [])
        transcripts = columns.get("transcript", [_NO_TRANSCRIPT] * len(texts))
        if "text" not in columns or not len(starts) == len(ends) == len(texts) == len(transcripts):
            raise UserError(
                f"{place}: expected `start`, `end` and `text` of one length. "
                "Give UniVL's data pickle here, and its feature pickle as --features."
            )
        for number, (start, end, text, transcript) in enumerate(zip(starts, ends, texts, transcripts, strict=True)):
            entry = _entry(video_name(key, place), number, f"{place}, segment {number}", start, end, text)
            if isinstance(transcript, str) and transcript != _NO_TRANSCRIPT:
                entry.transcript = fields.collapse_whitespace(transcript) or None
            yield entry


def _as_list(value: Any) -> list[Any]:
    return value.ravel().tolist() if isinstance(value, np.ndarray) else list(value) if isinstance(value, list) else []


def _entry(video: str, number: int, where: str, start: Any, end: Any, text: Any) -> Entry:
    start, end = fields.parse_segment(start, end, where)
    if start is None or end is None:
        raise UserError(f"{where}: the segment lacks its start or end. Give both, in seconds.")
    return Entry(f"{video}_{number}", video, where, list(fields.parse_captions(text, where)), start=start, end=end)
