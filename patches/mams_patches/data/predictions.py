"""Predictions and references in the files that `mams score` takes: our own, and COCO's."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from mams_patches.data import fields
from mams_patches.data.manifest import Clip, check_format, parse_manifest
from mams_patches.data.text_files import TextFile
from mams_patches.errors import UserError

# COCO's `id` numbers the caption, so `image_id` comes first.
_ID_KEYS = ("imageid", "videoid", "id")
_CAPTION_KEYS = ("caption", "predcaption")


@dataclass(frozen=True)
class Predictions:
    captions: dict[str, str]
    small_share: float | None  # of the rows that name a module


def read_predictions(path: Path, known_ids: Collection[str] = ()) -> Predictions:
    """An id that is not among `known_ids` is matched to the one that differs only by a video extension."""
    by_stem = {fields.without_extension(known): known for known in known_ids}
    captions: dict[str, str] = {}
    places: dict[str, str] = {}
    modules: list[str] = []
    for where, record in TextFile.read(path).json_records():
        row = fields.parse_object(record, where)
        check_format(row, where)
        if (caption := fields.first_of(row, _CAPTION_KEYS)) is None:
            raise UserError(f'{where}: no `caption`. Write each prediction as {{"id": ..., "caption": ...}}.')
        clip = fields.parse_id(fields.first_of(row, _ID_KEYS), where)
        clip = clip if clip in known_ids else by_stem.get(fields.without_extension(clip), clip)
        if clip in captions:
            raise UserError(f"{where}: the id {clip} is repeated ({places[clip]}). Keep one prediction for each clip.")
        captions[clip], places[clip] = fields.parse_caption(caption, where), where
        if "module" in row:
            modules.append(str(row["module"]).strip().lower())
    if not captions:
        raise UserError(f"{path} has no predictions. Write one a line, with `id` and `caption`.")
    return Predictions(captions, sum(name.startswith("small") for name in modules) / len(modules) if modules else None)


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
