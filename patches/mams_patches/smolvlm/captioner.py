"""SmolVLM with its glance: a video is decoded, glanced at, and only then encoded."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import SmolVLMForConditionalGeneration

from mams_core import Batch, Glance, Mams, MamsConfig
from mams_patches.data.frame_cache import video_of
from mams_patches.data.manifest import Clip
from mams_patches.data.video import Sample, sample_frames
from mams_patches.models import glance
from mams_patches.models.captioner import Captioner
from mams_patches.models.hub import load_pretrained
from mams_patches.models.options import Loading, Wording
from mams_patches.models.precision import choose_device, choose_precision, float_type
from mams_patches.smolvlm.adapter import FRAMES, SmolVlmAdapter
from mams_patches.smolvlm.encoder import FrameEncoder, processor_settings
from mams_patches.smolvlm.prompt import Prompter
from mams_patches.smolvlm.sentences import first_sentence, whole_sentences


@dataclass(frozen=True)
class Loaded:
    """One video: a decoded frame can take 12 MB, and its frames already make a batch for the glance."""

    sample: Sample
    thumbnails: Tensor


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
        self.adapter = SmolVlmAdapter(self.model, Prompter(folder, self.model.model.image_seq_len))
        self.model.mams = Mams(self.adapter, config).eval()
        self._times: dict[Clip, np.ndarray] = {}
        self.times = self._times.get

    def load(self, clips: Sequence[Clip]) -> Iterator[Loaded]:
        for clip in clips:
            sample = sample_frames(video_of(clip), FRAMES, start=clip.start, end=clip.end)
            self._times[clip] = sample.times
            yield Loaded(sample, torch.from_numpy(sample.pixels(range(len(sample.times)), glance.SIDE)))

    def encode(self, loaded: Loaded) -> Glance:
        sample, device = loaded.sample, self.model.device
        count, (start, end) = len(sample.times), sample.segment
        # The model is told of a segment as of a whole video, in whole seconds.
        seconds = np.pad(np.maximum(sample.times - start, 0), (0, FRAMES - count)), np.array([end - start])
        times, duration = (torch.from_numpy(each.round(3)).long().to(device) for each in seconds)

        def encode(rows: Tensor, slots: Tensor) -> Batch:
            tokens = self.encoder(list(sample.pixels([slot for slot in slots[0].tolist() if slot < count])))
            padded = nn.functional.pad(tokens, (0, 0, 0, 0, 0, slots.shape[1] - len(tokens)))
            return Batch.of(padded[None], times=times[slots], duration=duration)

        embeddings = nn.functional.pad(self.glance(loaded.thumbnails).to(device), (0, 0, 0, FRAMES - count))
        return Glance(embeddings[None], torch.arange(FRAMES, device=device)[None] < count, encode)

    def word(self, wording: Wording) -> None:
        self.adapter.wording = wording

    def text(self, caption: list[int]) -> str:
        text = self.adapter.prompter.text(caption)
        if self.adapter.wording.detail != "full":
            return first_sentence(text)
        return " ".join(text.split()) if caption[-1] in self.adapter.ends else whole_sentences(text)
