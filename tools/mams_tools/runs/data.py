"""The clips of a run."""

import hashlib
import json
import logging
from collections.abc import Sequence
from typing import Any

from mams_patches.backbone import Backbone
from mams_patches.data.manifest import Clip
from mams_patches.errors import UserError
from mams_patches.runs.settings import TrainSettings

log = logging.getLogger(__name__)


def split_of(clips: Sequence[Clip], split: str, cure: str = "") -> list[Clip]:
    chosen = [clip for clip in clips if clip.split == split]
    if not chosen:
        present = ", ".join(sorted({clip.split for clip in clips if clip.split})) or "none"
        raise UserError(f"the manifest has no {split} clips (its splits: {present}){cure}")
    return chosen


def readable(backbone: Backbone[Any], settings: TrainSettings, clips: Sequence[Clip], skip_bad: bool) -> list[Clip]:
    bad = {clip.id for clip in backbone.unreadable(settings, clips, skip_bad)}
    if bad:
        log.warning(
            "left out %d of %d clips that cannot be read: %s", len(bad), len(clips), ", ".join(sorted(bad)[:10])
        )
    if len(bad) == len(clips):
        raise UserError(f"none of the {len(clips)} clips can be read")
    return [clip for clip in clips if clip.id not in bad]


def digest(clips: Sequence[Clip]) -> str:
    """Of what training depends on, wherever the files are."""
    rows = [(clip.id, clip.split, clip.captions, clip.start, clip.end, clip.transcript) for clip in clips]
    return hashlib.sha256(json.dumps(rows).encode()).hexdigest()
