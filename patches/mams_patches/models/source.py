"""A model that can caption, whether a run, a folder or a hub name gave it. It is built only when it is opened."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import ClassVar, Literal

import numpy as np
from tqdm import tqdm

from mams_core import MamsConfig, without_dropout
from mams_patches.data.manifest import Clip
from mams_patches.data.segments import Reel
from mams_patches.data.video import Frames, Sample
from mams_patches.errors import UserError
from mams_patches.models.captioner import Captioner
from mams_patches.models.captioning import timed_batches
from mams_patches.models.options import Loading, Routing, Wording, changed

log = logging.getLogger(__name__)


class Source(ABC):
    """All that a model must give in order to caption. Training is a `Backbone`'s business."""

    name: str
    backbone: str
    loading: Loading
    config: MamsConfig | None
    """None for a baseline."""
    reads: Literal["video", "features"] = "video"
    stays_open = True
    """If not, `open` builds the model anew, and takes over the working folder and stdout until its block ends."""
    batch_size = 1
    """How many clips its captioner loads at once."""

    @abstractmethod
    def open(self) -> AbstractContextManager[Captioner]: ...

    @abstractmethod
    def unreadable(self, clips: Sequence[Clip], skip_bad: bool) -> list[Clip]:
        """The clips to leave out. Without `skip_bad` there are none, and a bad one is an error now or when read."""

    @abstractmethod
    def pictures(self, clip: Clip) -> np.ndarray | None:
        """The frames that a prediction's `frames` count, for display; None where there are only features."""

    @abstractmethod
    def describe(self) -> str:
        """A few words on the method and the model."""

    def decode(self, reel: Reel, clip: Clip, count: int) -> Frames | Sample:
        """The clip's frames, in the form that its captioner takes from a `Decoded` clip."""
        return reel.sample(count, clip.start, clip.end)

    def readable(self, clips: Sequence[Clip], skip_bad: bool) -> list[Clip]:
        return without(self.unreadable(clips, skip_bad), clips)

    def routed(self, routing: Routing) -> MamsConfig | None:
        """The configuration under `routing`, but for a budget's threshold, which depends on the videos."""
        if not (given := changed(routing)):
            return self.config
        if self.config is None:
            option = next(iter(given)).replace("_", "-")
            raise UserError(f"{self.name} is a baseline and has one module; leave out --{option}")
        if routing.budget is not None and self.config.router != "glance":
            raise UserError(f"--budget needs the method mams-glance; for {self.name}, use --small-share")
        module = self.config.module_names[-2] if routing.module == "small" else routing.module
        return self.config.updated(module=module or "auto", inference_share=routing.small_share)

    def prepare(self, captioner: Captioner, clips: Sequence[Clip], routing: Routing, wording: Wording) -> None:
        """Set the opened model up for captioning `clips`, over which a budget then holds."""
        self.prepare_for(captioner, [clips], routing, wording)

    def prepare_for(
        self, captioner: Captioner, groups: Iterable[Sequence[Clip]], routing: Routing, wording: Wording
    ) -> None:
        """The same for clips that come a group at a time. They are read only under a budget."""
        config = self.routed(routing)
        captioner.word(wording)
        if (mams := captioner.mams) is not None and config is not None:
            mams.config = config
            if routing.budget is not None:
                batches = (batch for batch, _ in timed_batches(captioner, groups))
                glances = tqdm(batches, "glancing", leave=False, disable=None)
                with without_dropout(captioner.model), glances:
                    mams.fit_budget(glances, routing.budget)


class Pretrained(Source):
    """A model that captions as it was published. Each has a `PRETRAINED` in `mams_patches.NAME.pretrained`.

    NAME is the `model_type` in its config.json.
    """

    default_name: ClassVar[str]
    stock_wording: ClassVar[Wording]
    """Makes our captioner write as `stock` does: greedily, and past the end of the first sentence."""

    def __init__(self, name: str, loading: Loading) -> None:
        if loading.checkout is not None:
            raise UserError(f"the {self.backbone} backbone needs no checkout; leave out --checkout")
        self.name, self.loading = name, loading

    def describe(self) -> str:
        return f"mams-glance on {self.backbone}, pretrained"

    @abstractmethod
    def decode_each(self, clips: Sequence[Clip], skip_bad: bool) -> list[Clip]:
        """Find the bad clips now, by decoding the frames that captioning will. Without `skip_bad`, one is an error."""

    @abstractmethod
    def stock(self) -> Callable[[Clip], tuple[str, int]]:
        """The model as its publisher runs it, for benchmarks: from a clip to its caption and the frames encoded."""


def without(unreadable: Sequence[Clip], clips: Sequence[Clip]) -> list[Clip]:
    bad = {clip.id for clip in unreadable}
    if bad:
        examples = ", ".join(sorted(bad)[:10])
        log.warning("left out %d of %d clips that cannot be read: %s", len(unreadable), len(clips), examples)
        if len(unreadable) == len(clips):
            raise UserError(f"none of the {len(clips)} clips can be read")
    return [clip for clip in clips if clip.id not in bad]
