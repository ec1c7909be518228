"""The clips of a run."""

import hashlib
import json
from collections.abc import Sequence

from mams_patches.data.manifest import Clip
from mams_patches.errors import UserError


def split_of(clips: Sequence[Clip], split: str, cure: str = "") -> list[Clip]:
    chosen = [clip for clip in clips if clip.split == split]
    if not chosen:
        present = ", ".join(sorted({clip.split for clip in clips if clip.split})) or "none"
        raise UserError(f"the manifest has no {split} clips (its splits: {present}){cure}")
    return chosen


def digest(clips: Sequence[Clip]) -> str:
    """Of what training depends on, wherever the files are."""
    rows = [(clip.id, clip.split, clip.captions, clip.start, clip.end, clip.transcript) for clip in clips]
    return hashlib.sha256(json.dumps(rows).encode()).hexdigest()
