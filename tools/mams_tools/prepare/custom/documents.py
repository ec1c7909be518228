"""The rows of a JSON file, however it nests them."""

import re
from collections.abc import Iterator
from typing import Any

from mams_patches.data import fields
from mams_patches.data.text_files import TextFile
from mams_tools.prepare.annotation_files import split_in_name
from mams_tools.prepare.custom.names import (
    CHAT,
    FILE,
    ID,
    LIKE_SPLITS,
    LIKE_TIMES,
    ROW_LISTS,
    SPLIT,
    VIDEO,
    Names,
    Notes,
    Row,
    keys_like,
    named_split,
)
from mams_tools.prepare.entries import json_list


def first_object(value: Any) -> dict[str, Any]:
    """The first item of a list of objects, with plain keys. Empty for any other value."""
    is_objects = isinstance(value, list) and value and isinstance(value[0], dict)
    return fields.parse_object(value[0], "") if is_objects else {}


def inner_rows_key(cells: dict[str, Any], names: Names) -> str | None:
    """The key of a video's own list of captioned objects, such as YouCook2's `annotations`."""
    return next((key for key, value in cells.items() if names.caption_keys(first_object(value))), None)


class Documents:
    def __init__(self, names: Names, notes: Notes) -> None:
        self.names, self.notes = names, notes

    def rows(self, file: TextFile, video: str | None = None) -> Iterator[Row]:
        """`video` is the one that the file lies beside."""
        records = file.json_records()
        whole = records[0][1] if len(records) == 1 else None
        if isinstance(whole, dict) and not self._is_row(fields.parse_object(whole, file.name), file, video):
            yield from self._of_document(whole, file.name, None)
            return
        for where, record in records:
            cells = fields.parse_object(record, where)
            yield Row(where, {"id": video} | cells if video and cells.keys().isdisjoint(VIDEO) else cells)

    def _is_row(self, cells: dict[str, Any], file: TextFile, video: str | None) -> bool:
        """Whether a file's only object is one row."""
        if self._rows_key(cells) or self._columns(cells):
            return False
        has_captions = bool(self.names.caption_keys(cells)) or (self._is_captioned(cells) and "name" not in cells)
        if file.text.lstrip().startswith("["):  # in a list, half a row is a faulty row
            return has_captions or self._names_a_video(cells)
        if isinstance(name := fields.first_of(cells, FILE), str) and " " not in name:  # and so no caption
            return True
        return has_captions and (bool(video) or self._names_a_video(cells))

    def _of_document(self, whole: dict[str, Any], name: str, split: str | None) -> Iterator[Row]:
        document = fields.parse_object(whole, name)
        are_splits = len(whole) > 1 and all(named_split(key) and first_object(value) for key, value in whole.items())
        if are_splits or any(named_split(key) and self._is_group(value) for key, value in whole.items()):
            for key, value in whole.items():
                if value and (named_split(key) or self._lists_rows(value)):
                    yield from self._of_group(value, key, name, named_split(key) or fields.parse_split(key, name))
                elif key != "info" and isinstance(value, dict) and self._is_group(value):
                    self.notes.add(name, f"{fields.quoted(key)} is not read, because it is not train, val or test.")
        elif rows_key := self._rows_key(document):
            yield from self._joined(document, rows_key, name, split)
        elif columns := self._columns(document):
            for number, values in enumerate(zip(*columns.values(), strict=True), 1):
                where = f"{name}, row {number}"
                yield Row(where, fields.parse_object(dict(zip(columns, values, strict=True)), where), split=split)
        elif groups := [key for key, value in whole.items() if self._wraps_rows(key, value)]:
            named = {key: found for key in groups if (found := split_in_name(key))}
            if named and not split and not 1 < len(named) == len(groups):
                self.notes.add(name, f"`{min(named)}` looks like a split, but is not used. Give each row a `split`.")
                named = {}
            for key in groups:
                yield from self._of_group(whole[key], key, name, split or named.get(key))
        else:
            for video, value in whole.items():
                where = f"{name}, video {video}"
                cells = fields.parse_object(value, where) if isinstance(value, dict) else {"captions": value}
                yield Row(where, {"id": video} | cells, split=split)

    def _of_group(self, value: Any, key: str, name: str, split: str | None) -> Iterator[Row]:
        if isinstance(value, dict):
            return self._of_document(value, f"{name}, {key}", split)
        return (Row(where, cells, split=split) for where, cells in json_list({key: value}, key, name))

    def _joined(self, document: dict[str, Any], key: str, name: str, split: str | None) -> Iterator[Row]:
        """As in COCO's format, a second list may give each video's file and split."""
        videos: dict[str, dict[str, Any]] = {}
        shared = {"split": document["split"]} if named_split(document.get("split")) else {}
        if unused := [
            key for key in document if key not in shared and (LIKE_SPLITS.fullmatch(key) or named_split(key))
        ]:
            self.notes.add(name, f"`{unused[0]}` looks like a split, but is not used. Give each row a `split`.")
        for other in ("videos", "images"):
            if other != key and first_object(document.get(other)):
                for where, video in json_list(document, other, name):
                    videos |= {str(video[column]): video for column in ("id", "videoid") if column in video}
                    if times := keys_like(LIKE_TIMES, tuple(video)):
                        self.notes.add(where, f"times are not read from the `{other}` list ({', '.join(times)}).")
        for where, cells in json_list(document, key, name):
            video = videos.get(str(fields.first_of(cells, ("imageid", "videoid"))), {})
            file = fields.first_of(video, ("filename", *FILE))
            if "imageid" in cells:
                cells |= {"id": cells["imageid"], "video": file or cells["imageid"]}
            elif file and not fields.first_of(cells, FILE):
                cells["video"] = file
            if (own := fields.first_of(cells, SPLIT) or fields.first_of(video, SPLIT)) is not None:
                cells["split"] = own
            yield Row(where, shared | cells, split=split)

    def _rows_key(self, document: dict[str, Any]) -> str | None:
        """Beside a video's name, rows with only an `id` are that video's captions."""
        is_video = self._names_a_video(document) and self.names.video_key(tuple(document)) not in ID
        for key in ROW_LISTS:
            column = self.names.video_key(tuple(first_object(document.get(key))))
            if self._lists_rows(document.get(key)) and not (is_video and column in ID):
                return key
        return None

    def _columns(self, document: dict[str, Any]) -> dict[str, list[Any]]:
        """A table by columns, as pandas writes it: each is a list, or a map from row number to cell."""
        video = self.names.video_key(tuple(document))
        if not video or not set(self.names.caption_keys(document)) - set(CHAT):
            return {}
        if not isinstance(index := document[video], dict | list):
            return {}
        if isinstance(index, dict) and all(isinstance(column, dict) for column in document.values()):
            return {key: [column.get(number) for number in index] for key, column in document.items()}
        is_table = all(isinstance(column, list) and len(column) == len(index) for column in (index, *document.values()))
        return document if is_table and not first_object(index) else {}

    def _is_group(self, value: Any) -> bool:
        """Whether it describes many videos. One video may be called `train` or `data` too."""
        if not isinstance(value, dict):
            return self._names_a_video(first_object(value))
        cells = fields.parse_object(value, "")
        own = [key for key in cells if not key.isdecimal()]
        return bool(self._rows_key(cells) or self._columns(cells) or (cells and not self.names.caption_keys(own)))

    def _wraps_rows(self, key: str, value: Any) -> bool:
        if fields.plain_key(key) in ROW_LISTS:
            return self._is_group(value) or bool(first_object(value))
        if not self._lists_rows(value):
            return False
        column = self.names.video_key(tuple(first := first_object(value)))
        # Under a video's name, an `id` may number the captions.
        return column not in ID or not (key in (name := str(first[column])) or re.search(r"\d", name))

    def _lists_rows(self, value: Any) -> bool:
        first = first_object(value)
        return self._names_a_video(first) and self._is_captioned(first)

    def _names_a_video(self, cells: dict[str, Any]) -> bool:
        if (column := self.names.video_key(tuple(cells))) is None:
            return bool(cells.keys() & set(CHAT))  # a message may hold the video
        return not first_object(cells[column]) and not isinstance(cells[column], dict)

    def _is_captioned(self, cells: dict[str, Any]) -> bool:
        return bool(self.names.caption_keys(cells) or inner_rows_key(cells, self.names))
