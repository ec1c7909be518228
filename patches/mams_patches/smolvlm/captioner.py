"""SmolVLM as it was published, with its glance: a video is decoded, glanced at, and only then encoded."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from transformers import SmolVLMForConditionalGeneration

from mams_core import Glance, Mams, MamsConfig
from mams_patches.data.manifest import Clip
from mams_patches.models import glance
from mams_patches.models.captioner import Captioner
from mams_patches.models.hub import load_pretrained
from mams_patches.models.options import Loading, Wording
from mams_patches.models.precision import choose_device, choose_precision, float_type
from mams_patches.smolvlm.adapter import FRAMES, SmolVlmAdapter
from mams_patches.smolvlm.encoder import FrameEncoder, processor_settings
from mams_patches.smolvlm.prompt import Prompter
from mams_patches.smolvlm.videos import Footage, glanced


class SmolVlmCaptioner(Captioner):
    model: Any
    adapter: SmolVlmAdapter
    least_batch = 16

    def __init__(self, folder: Path, config: MamsConfig, loading: Loading) -> None:
        device = choose_device(loading.device)
        self.precision = choose_precision(loading.precision, device)
        processor = processor_settings(folder)
        self.glance = glance.load_glance(loading.glance or glance.DINO, device)
        dtype = float_type(self.precision, device)
        self.model = load_pretrained(SmolVLMForConditionalGeneration, folder, dtype=dtype).to(device)
        self.encoder = FrameEncoder(self.model, processor, int8=self.precision == "int8")
        self.adapter = SmolVlmAdapter(self.model, Prompter(folder))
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
