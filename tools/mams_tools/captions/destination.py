"""What `--out` and `--sidecar` have in common."""

import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from mams.results import Made
from mams_patches.data.manifest import Clip
from mams_tools.captions.formats import Row
from mams_tools.captions.journal import Line, size_of


@dataclass
class Progress:
    """What a destination holds already, by the videos' ids."""

    done: set[str] = field(default_factory=set)
    reached: dict[str, float] = field(default_factory=dict)
    """Where the captions of a half captioned video end."""
    foreign: set[str] = field(default_factory=set)
    """Those of `done` whose captions mams did not write."""


class Destination(ABC):
    """Making one checks all that can be checked without the model, and replaces nothing."""

    def __init__(self, videos: Sequence[Clip], overwrite: bool) -> None:
        self.videos, self.overwrite = {clip.id: path_of(clip) for clip in videos}, overwrite
        self.settings: Line = {}

    @abstractmethod
    def resume(self, settings: Line) -> Progress:
        """Mend what a crash left, and refuse captions that were made with other `settings`."""

    @abstractmethod
    def write(self, row: Row, made: Made) -> None:
        """A video's segments come in order. Those of several videos may be mixed."""

    def entry(self, made: Made, key: str, text: str) -> Line:
        size, end = size_of(self.videos[made.name]), made.span and made.span[1]
        return {"video": key, "bytes": size, "end": end, "last": made.progress == 1, "text": text}


def path_of(clip: Clip) -> Path:
    path = clip.video or clip.features
    assert path is not None
    return path


def real_name(path: Path) -> str:
    """The same however the path is spelled. A file that is a link keeps its own name."""
    return os.path.join(os.path.realpath(path.parent), path.name)  # noqa: PTH118
