"""From files to clips, each with its split."""

import hashlib
import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from mams_patches.data.fields import plain_key
from mams_patches.errors import UserError
from mams_tools.prepare.annotation_files import AnnotationFile, split_in_name
from mams_tools.prepare.custom.files import File, absolute, read_files
from mams_tools.prepare.custom.names import Names, Notes, named_split
from mams_tools.prepare.custom.rows import RowReader
from mams_tools.prepare.entries import Annotations, Entry, Splits, video_name

Read = list[tuple[File, list[Entry]]]


@dataclass(frozen=True)
class Draw:
    val_share: float
    test_share: float
    seed: int

    def splits(self, videos: Collection[str]) -> dict[str, str]:
        """Ordered by a hash, so that the split depends on neither the order of rows nor the Python version."""
        if self.val_share + self.test_share > 1:
            raise UserError("--val-share and --test-share add up to more than 1. Lower them.")
        order = sorted(videos, key=lambda video: hashlib.sha256(f"{self.seed}:{video}".encode()).digest())
        least = 1 if len(order) >= 3 else 0
        shares = (self.test_share, self.val_share)
        test, val = (max(least, round(share * len(order))) if share else 0 for share in shares)
        return {video: "test" if n < test else "val" if n < test + val else "train" for n, video in enumerate(order)}


def read(
    sources: Iterable[AnnotationFile], names: Names, draw: Draw, stems: Collection[str], skip_bad: bool
) -> Annotations:
    notes = Notes()
    files, reader = read_files(list(sources), names, stems, notes), RowReader(names, notes, skip_bad)
    found = [(file, reader.entries(file.rows)) for file in files.described]
    rows = [row for _, entries in found for row in entries]
    for name in (name for name in names.captions if rows and plain_key(name) not in reader.read_keys):
        raise UserError(f"no row has a `{name}`. Check its spelling in --caption-column.")
    _restore_whole_numbers(rows)
    _tell_namesakes_apart(found)
    _drop_repeated_sidecars(found)
    _split_by_file(found, reader.like_splits, bool(files.listed))
    splits = Splits()
    for row in rows:
        splits.put(row.video, row.split, row.where)
    for video, split, where in files.listed:
        splits.put(video_name(video, where), split, where)
    entries = _merge_rows(rows)
    captioned = [entry for entry in entries if entry.captions]
    videos = {entry.video for entry in captioned}
    stated = splits.by_video or splits_in_paths(videos)
    by_video = stated or draw.splits(videos)
    for entry in captioned:
        if entry.video not in by_video:
            raise UserError(f"{entry.where}: {entry.video} has no split, though others do. Give all one, or none.")
        entry.split = by_video[entry.video]
    lines = notes.lines() + ([] if stated else reader.like_splits.lines())
    return Annotations(entries, bad=reader.bad, notes=lines, is_drawn=not stated)


def _split_by_file(found: Read, unused: Notes, has_lists: bool) -> None:
    """Rows without a split take that of their file's name or folder."""
    named = [(not file.is_sidecar and split_in_name(file.name)) or split_in_folders(file.folder) for file, _ in found]
    # A lone `test.csv` is more likely someone's trial than a test split.
    are_splits = (len(found) > 1 or has_lists) and all(named)
    for (file, entries), split in zip(found, named, strict=True):
        stated = split if are_splits else videofolder_split(file.name)
        if split and not stated:
            unused.add(
                file.name,
                f"its name says {split}, but the splits are drawn at random. "
                "To keep them, add a `split` column, or give several files that are all named after splits.",
            )
        if are_splits and split_in_name(file.name) and not file.is_sidecar:
            takers = entries
        else:  # a folder yields to a column, even to one that is filled once for each video
            own = {entry.video for entry in entries if entry.split}
            takers = [entry for entry in entries if entry.video not in own]
        for entry in takers:
            entry.split = entry.split or stated


def _tell_namesakes_apart(found: Read) -> None:
    """`train/metadata.csv` and `test/metadata.csv` may each lie beside a `1.mp4` of their own."""
    folders = defaultdict(set)
    for file, entries in found:
        for entry in entries:
            folders[entry.video].add(file.folder)
    for file, entries in found:
        for entry in entries:
            if file.folder and len(folders[entry.video]) > 1 and _lies_beside(entry, file):
                name = f"{file.folder}/{entry.video}"
                entry.id, entry.video = name if entry.id == entry.video else entry.id, name


def _drop_repeated_sidecars(found: Read) -> None:
    """A folder may have its captions both in a table and beside the videos."""
    sidecars = {entry.video: entry for file, entries in found if file.is_sidecar for entry in entries}
    for entry in (entry for file, entries in found if not file.is_sidecar for entry in entries):
        if (sidecar := sidecars.get(entry.video)) and (sidecar.start, sidecar.end) == (entry.start, entry.end):
            sidecar.captions = [caption for caption in sidecar.captions if caption not in entry.captions]


def _lies_beside(entry: Entry, file: File) -> bool:
    written = Path(entry.written)
    is_below = not written.is_absolute() and ".." not in written.parts
    return is_below and os.access(Path(file.name).parent / written, os.F_OK)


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


def split_in_folders(folders: str) -> str | None:
    """That of the outermost folder which names one: `test/train_station` is in `test`."""
    return next(filter(None, map(split_in_name, PurePosixPath(folders).parts)), None)


def videofolder_split(name: str) -> str | None:
    """Hugging Face's `test/metadata.csv` states a split even when it is the only file."""
    path = absolute(name)
    return named_split(path.parent.name) if path.stem.lower() == "metadata" else None


def splits_in_paths(videos: Collection[str]) -> dict[str, str]:
    """Empty unless each video lies in a folder such as `train/`, and there is more than one such split."""
    found = {video: split for video in videos for part in video.split("/")[:-1] if (split := named_split(part))}
    return found if len(found) == len(videos) and len(set(found.values())) > 1 else {}
