"""SmolVLM as it was published, with its glance: a video is decoded, glanced at, and only then encoded."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mams_core import Glance, Mams, MamsConfig
from mams_patches.data.manifest import Clip
from mams_patches.models import glance
from mams_patches.models.captioner import Captioner
from mams_patches.models.options import Loading, Wording
from mams_patches.models.precision import choose_device, choose_precision
from mams_patches.smolvlm.adapter import FRAMES, SmolVlmAdapter
from mams_patches.smolvlm.model import Parts
from mams_patches.smolvlm.videos import Footage, glanced


class SmolVlmCaptioner(Captioner):
    model: Any
    adapter: SmolVlmAdapter
    least_batch = 16

    def __init__(self, folder: Path, config: MamsConfig, loading: Loading) -> None:
        device = choose_device(loading.device)
        self.precision = choose_precision(loading.precision, device)
        self.glance = glance.load_glance(loading.glance or glance.DINO, device)
        parts = Parts.load(folder, self.precision, device)
        self.model, self.encoder, self.adapter = parts.model, parts.encoder, parts.adapter
        self.model.mams = Mams(self.adapter, config).eval()
        self._times: dict[Clip, list[np.ndarray]] = {}
        self.times = self._take_times

    def load(self, clips: Sequence[Clip]) -> Iterator[Footage]:
        """One video at a time: a decoded frame can take 12 MB, and its frames already make a batch for the glance."""
        for clip in clips:
            video = Footage(clip, FRAMES)
            _ = video.thumbnails  # Here, because this runs beside the model.
            self._times.setdefault(clip, []).append(video.sample.times)
            yield video

    def encode(self, loaded: Footage) -> Glance:
        return glanced([loaded], self.glance, self.encoder, self.model.device)

    def word(self, wording: Wording) -> None:
        self.adapter.wording = wording

    def text(self, caption: list[int]) -> str:
        return self.adapter.text(caption)

    def _take_times(self, clip: Clip) -> np.ndarray:
        """They are forgotten once they are taken, so that memory does not grow with the videos."""
        times = self._times[clip].pop()
        if not self._times[clip]:
            del self._times[clip]
        return times
