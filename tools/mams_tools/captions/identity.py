"""All that decides a caption's words, and so must be the same when a file of captions is continued."""

import hashlib
import json
from dataclasses import asdict
from pathlib import Path

from mams.streaming import Task
from mams_patches.models import glance
from mams_patches.models.source import Source
from mams_patches.sources import RunSource
from mams_patches.training.checkpoints import WEIGHTS
from mams_tools.captions.journal import Line


def settings_of(source: Source, task: Task, prefix: str | None) -> Line:
    """By the options' names. The device and the precision are left out, so that another machine can go on."""
    chosen = asdict(task.wording) | asdict(task.routing) | asdict(task.cutting) | {"prefix": prefix or None}
    if chosen["detail"] == "brief":
        chosen["detail"] = None
    if isinstance(source, RunSource) and (checksum := source.checkpoint.checksums.get(WEIGHTS)):
        chosen["model"] = f"sha256:{checksum[:32]}"  # It has just been verified, and gigabytes take seconds.
    else:
        chosen["model"] = _fingerprint(source.checkpoint.folder if isinstance(source, RunSource) else source.name)
    chosen["set"] = json.dumps(source.loading.settings, sort_keys=True) if source.loading.settings else None
    if (name := source.loading.glance) not in (None, glance.DINO):
        chosen["glance"] = name if name == glance.THUMBNAIL else _fingerprint(name)
    return {name.replace("_", "-"): value for name, value in chosen.items() if value is not None}


def _fingerprint(model: str | Path) -> str:
    """A model is known by its weights, since it may be moved, or trained further. A hub name stands for itself."""
    if not (files := [Path(model)] if Path(model).is_file() else sorted(Path(model).glob("*.safetensors"))):
        return str(model)
    digest = hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            hashlib.file_digest(file, lambda: digest)
    return f"sha256:{digest.hexdigest()[:32]}"
