"""SmolVLM for the commands and the Python API. It needs no run."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

import numpy as np
import torch

from mams_core import MamsConfig
from mams_patches.data.manifest import Clip
from mams_patches.data.prefetch import for_each_video
from mams_patches.errors import UserError
from mams_patches.models import glance
from mams_patches.models.hub import Unreachable, model_folder
from mams_patches.models.options import Loading, Routing, Wording
from mams_patches.models.source import Pretrained
from mams_patches.smolvlm.adapter import FRAMES, MAX_TOKENS
from mams_patches.smolvlm.captioner import SmolVlmCaptioner
from mams_patches.smolvlm.model import DEFAULT_NAME, DINO_COVERAGE, MODEL_FILES, SMALL_FRAMES, THUMBNAIL_COVERAGE
from mams_patches.smolvlm.text import QUESTIONS
from mams_patches.smolvlm.videos import Footage


class SmolVlm(Pretrained):
    backbone = "smolvlm"
    default_name = DEFAULT_NAME
    stock_wording = Wording("full", QUESTIONS["brief"], MAX_TOKENS["brief"], beams=1)

    def __init__(self, name: str, loading: Loading) -> None:
        super().__init__(name, loading)
        coverage = THUMBNAIL_COVERAGE if loading.glance == glance.THUMBNAIL else DINO_COVERAGE
        self.config: MamsConfig = MamsConfig.for_method(
            "mams-glance", small_frames=SMALL_FRAMES, glance_selection="spans", coverage=coverage
        )

    def folder(self) -> Path:
        try:
            return model_folder(self.name, MODEL_FILES)
        except Unreachable as error:
            if self.loading.glance is not None:
                raise
            raise UserError(f"{error}. {glance.DINO} is needed likewise, as --glance") from error

    @functools.cached_property
    def captioner(self) -> SmolVlmCaptioner:
        return SmolVlmCaptioner(self.folder(), self.config, self.loading)

    def open(self) -> AbstractContextManager[SmolVlmCaptioner]:
        return contextlib.nullcontext(self.captioner)

    def routed(self, routing: Routing) -> MamsConfig | None:
        if routing.small_share is not None:
            raise UserError(f"--small-share needs a run's training clips; for {self.name}, use --budget")
        return super().routed(routing)

    def unreadable(self, clips: Sequence[Clip], skip_bad: bool) -> list[Clip]:
        for clip in (clip for clip in clips if clip.video is None):
            raise UserError(f"{clip.id} has no video, which {self.backbone} reads; only a univl run reads features")
        return self.decode_each(clips, skip_bad) if skip_bad else []

    def decode_each(self, clips: Sequence[Clip], skip_bad: bool) -> list[Clip]:
        def decode(clip: Clip) -> None:
            self.pictures(clip)

        return for_each_video(decode, clips, torch.get_num_threads(), skip_bad, "Checking")

    def pictures(self, clip: Clip) -> np.ndarray:
        return Footage(clip, FRAMES).thumbnails

    def stock(self) -> Callable[[Clip], tuple[str, int]]:
        from mams_patches.smolvlm.stock import Stock  # It needs packages that nothing else does.

        return Stock(self.folder(), self.loading)


PRETRAINED = SmolVlm
