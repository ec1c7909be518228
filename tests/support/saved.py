"""Captioning with the checkpoints that upstream's scripts save."""

import json
from pathlib import Path

import mams
from mams.model import find_model
from mams_patches.data.manifest import write_manifest
from mams_patches.models.options import Loading
from mams_patches.upstream.saved import sidecar_of


def source_of(checkpoint, checkout=None, **settings):
    return find_model(str(checkpoint), Loading(checkout=checkout, settings=settings))


def loaded_captions(checkpoint, checkout, files):
    return [each.text for each in mams.load(checkpoint, checkout=checkout).caption(files)]


def evaluated_captions(command, checkpoint, checkout, clips, folder, *more):
    write_manifest(folder / "clips.jsonl", clips)
    data = (f"--data={folder / 'clips.jsonl'}", f"--split={clips[0].split}", f"--out={folder / 'results'}")
    scoring = ("--metrics=cider", "--tokenizer=python", "--json")
    result = json.loads(command("evaluate", "--model", checkpoint, "--checkout", checkout, *data, *scoring, *more))
    return [json.loads(line)["caption"] for line in Path(result["predictions"]).read_text().splitlines()]


def alone(checkpoint, folder, *, with_sidecar=False):
    """A copy that has none of upstream's files around it."""
    (copy := folder / "alone" / "deep" / checkpoint.name).parent.mkdir(parents=True, exist_ok=True)
    copy.write_bytes(checkpoint.read_bytes())
    if with_sidecar:
        sidecar_of(copy).write_bytes(sidecar_of(checkpoint).read_bytes())
    return copy
