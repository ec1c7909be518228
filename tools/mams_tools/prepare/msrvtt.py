"""MSR-VTT: the `videodatainfo` json files, and optionally the csv lists of the 9k/1k split."""

import re
from collections.abc import Iterable

from mams_patches.data import fields
from mams_patches.data.text_files import TextFile
from mams_patches.errors import UserError
from mams_tools.prepare.annotation_files import AnnotationFile
from mams_tools.prepare.entries import Annotations, Entry, Splits, first_of_each, json_list, video_name
from mams_tools.prepare.split_lists import SplitLists

FIRST_VAL, FIRST_TEST, VIDEOS = 6513, 7010, 10_000


def read(sources: Iterable[AnnotationFile]) -> Annotations:
    lists, splits, files = SplitLists(), Splits(), []
    for source in sources:
        file = source.text()
        if file.looks_like_json():
            files.append((file.name, _entries(file, splits)))
        else:
            lists.read(file)
    if not files:
        raise UserError("the split lists hold no captions. Add train_val_videodatainfo.json and the test set's file.")
    entries = first_of_each(files)
    for entry in entries:
        entry.split = splits.by_video.get(entry.video) or _official_split(entry.video)
    return lists.apply(entries)


def _entries(file: TextFile, splits: Splits) -> Iterable[Entry]:
    document = fields.parse_object(file.json_document(), file.name)
    entries: dict[str, Entry] = {}
    # `start time` and `end time` place a clip in its YouTube source. The released files are cut already.
    for where, video in json_list(document, "videos", file.name):
        name = video_name(video.get("videoid"), where)
        splits.put(name, fields.parse_split(video.get("split"), where), where)
        entries[name] = Entry(name, name, where)
    for where, sentence in json_list(document, "sentences", file.name):
        given = sentence.get("videoid")
        name = given if isinstance(given, str) and given in entries else video_name(given, where)
        if name not in entries:
            raise UserError(f"{where}: {name} is not among the file's `videos`. Add it there, or drop its sentences.")
        if caption := fields.parse_caption(sentence.get("caption"), where):
            entries[name].captions.append(caption)
    return entries.values()


def _official_split(name: str) -> str | None:
    found = re.fullmatch(r"video(\d{1,9})", name)
    if found is None or (number := int(found[1])) >= VIDEOS:
        return None
    return "train" if number < FIRST_VAL else "val" if number < FIRST_TEST else "test"
