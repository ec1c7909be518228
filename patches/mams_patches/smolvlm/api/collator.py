"""From videos and captions to a batch."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from mams_patches.attached.parts import require_mams
from mams_patches.data.manifest import Clip
from mams_patches.errors import UserError
from mams_patches.smolvlm.adapter import SmolVlmAdapter
from mams_patches.smolvlm.packing import packed
from mams_patches.smolvlm.videos import Encoder, Footage

COLUMNS = ("video", "caption", "captions", "start", "end")


class Collator:
    """Makes the arguments of the model and of its `generate` from rows, as `Trainer`'s `data_collator` does.

    A row has the path of a `video`, a `caption` or a list of `captions` for training, and perhaps a `start` and an
    `end` in seconds.
    """

    def __init__(self, model: Any) -> None:
        if not isinstance(adapter := require_mams(model).adapter, SmolVlmAdapter):
            raise UserError(f"expected a SmolVLM model, not a {type(model).__name__}")
        self.prompter, self.frames = adapter.prompter, adapter.slots

    def __call__(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        clips = [_clip(row) for row in rows]
        if not clips:
            raise UserError("a batch needs at least one row")
        text: dict[str, Tensor] = {}
        if any(clip.captions for clip in clips):
            for clip in (clip for clip in clips if not clip.captions):
                raise UserError(f"{clip.id} has no caption, though others in its batch do; give it one or leave it out")
            text = packed([[self.prompter.answer(caption) for caption in clip.captions] for clip in clips])
        return {**text, "videos": [_Decoded(clip, self.frames) for clip in clips]}

    def decode(self, ids: Tensor | np.ndarray) -> list[str]:
        """The captions in what `generate` or `Seq2SeqTrainer.predict` returned."""
        return [" ".join(self.prompter.text([each for each in row if each >= 0]).split()) for row in ids.tolist()]


class _Decoded(Footage):
    """Holds arrays alone, so that a loader's worker can decode it and send it on."""

    def __init__(self, clip: Clip, frames: int) -> None:
        super().__init__(clip, frames)
        _ = self.thumbnails, self.seconds
        self.pictures = self.sample.pixels(range(len(self.sample.times)))
        del self.sample

    def tokens(self, encoder: Encoder, slots: Sequence[int], side: int | None) -> Tensor:
        return encoder([self.pictures[slot] for slot in slots], side)


def _clip(row: Mapping[str, Any]) -> Clip:
    if not isinstance(video := row.get("video") if isinstance(row, Mapping) else None, str | os.PathLike):
        raise UserError('each row must be a dict with the path of its video, such as {"video": "clip.mp4"}')
    given: Any = next((row[name] for name in ("captions", "caption") if row.get(name) is not None), [])
    captions = tuple(given) if isinstance(given, list | tuple) else (given,)
    if not all(isinstance(caption, str) and caption.strip() for caption in captions):
        raise UserError(f"each caption of {video} must be text that is not empty, not {given!r}")
    start, end = row.get("start"), row.get("end")
    if not all(each is None or (isinstance(each, int | float) and each >= 0) for each in (start, end)):
        raise UserError(f"start and end of {video} must be seconds or None, not {start!r} and {end!r}")
    if end is not None and end <= (start or 0):
        raise UserError(f"{video} must end after it starts, not at {end}")
    return Clip(str(video), None, tuple(map(str.strip, captions)), video=Path(video), start=start, end=end)
