"""Clips as one of upstream's TSV data sets."""

import itertools
import json
from collections.abc import Iterable, Sequence
from pathlib import Path

from mams_patches.data.manifest import Clip
from mams_patches.files import write_json, write_text

DATA_SET = "clips.yaml"


def export_clips(folder: Path, clips: Sequence[Clip]) -> None:
    """A clip's key is its place in `clips`, because upstream splits users' ids and paths at tabs and underscores."""
    files = {name: folder / f"mams.{name}.tsv" for name in ("img", "caption", "caption_linelist")}
    captions = (json.dumps([{"caption": caption} for caption in clip.captions]) for clip in clips)
    write_tsv(files["img"], ((key, key) for key in range(len(clips))))
    write_tsv(files["caption"], enumerate(captions))
    write_tsv(
        files["caption_linelist"], ((key, n) for key, clip in enumerate(clips) for n in range(len(clip.captions)))
    )
    write_json(folder / DATA_SET, {name: file.name for name, file in files.items()})  # JSON is YAML too.


def write_tsv(file: Path, rows: Iterable[Sequence[object]]) -> None:
    """With the index of line offsets that upstream seeks by."""
    lines = ["\t".join(map(str, row)) + "\n" for row in rows]
    offsets = itertools.accumulate((len(line.encode()) for line in lines[:-1]), initial=0)
    write_text(file, "".join(lines))
    write_text(file.with_suffix(".lineidx"), "".join(f"{offset}\n" for offset in offsets))
