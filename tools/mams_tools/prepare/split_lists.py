"""Files that list the videos of one split, and say which in their name: `train_list.txt`, `MSRVTT_train.9k.csv`."""

import logging
from collections.abc import Iterator

from mams_patches.data.fields import quoted, some_of
from mams_patches.data.tables import find_table
from mams_patches.data.text_files import TextFile
from mams_patches.errors import UserError
from mams_tools.prepare.annotation_files import split_in_name
from mams_tools.prepare.entries import Annotations, Entry, Splits, video_name

log = logging.getLogger(__name__)


class SplitLists:
    def __init__(self) -> None:
        self.splits = Splits()
        self.feature_names: dict[str, str] = {}

    def read(self, file: TextFile) -> None:
        split = split_in_name(file.name)
        if split is None:
            raise UserError(
                f"{file.name} is neither this data set's captions nor a list named after a split. "
                "Leave it out, or put one of train, val and test in its name."
            )
        rows = list(_rows(file))
        if not rows:
            raise UserError(f"{file.name} lists no videos. Fetch it again, or leave it out.")
        for where, row in rows:
            video = video_name(row.get("videoid"), where).rpartition("/")[2]  # YouCook2 writes `recipe/video`
            self.splits.put(video, split, where)
            if "featurefile" in row:
                self.feature_names[video] = video_name(row["featurefile"], where)

    def apply(self, entries: list[Entry]) -> Annotations:
        """A list replaces the split that it is named after. Splits without a list keep their other videos."""
        listed = self.splits.by_video
        replaced = set(listed.values())
        kept, unlisted, unknown = [], [], dict.fromkeys(listed)
        for entry in entries:
            name = next((name for name in (entry.video, *entry.aliases) if name in listed), None)
            if name is not None:
                entry.split = listed[name]
                unknown.pop(name, None)
                if name in self.feature_names:
                    entry.aliases = (self.feature_names[name], *entry.aliases)
            elif listed and (entry.split is None or entry.split in replaced):
                unlisted.append(entry.id)
                continue
            kept.append(entry)
        if listed and len(unknown) == len(listed):
            raise UserError(
                f"no video in the split lists ({some_of(unknown, 3)}) has annotations. "
                "Add their captions, or the file that maps their names."
            )
        if unknown:
            log.warning("%d videos in the split lists have no annotations: %s.", len(unknown), some_of(unknown))
        return Annotations(kept, unlisted)


def _rows(file: TextFile) -> Iterator[tuple[str, dict[str, str]]]:
    if table := find_table(file, lambda columns: "videoid" in columns):
        yield from table.rows()
        return
    for number, line in file.lines():
        if (line := line.strip()) and (not line.startswith("#") or line == "#NAME?"):
            if len(line.split()) > 1 or "," in line or ";" in line:
                raise UserError(
                    f"{file.where(number)}: expected one id, found {quoted(line)}. "
                    "Put one on each line, or add a header with a video_id column."
                )
            yield file.where(number), {"videoid": line}
