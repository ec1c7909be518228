"""From videos to captions as they come: each video is opened when its turn comes, cut, decoded and forgotten."""

import itertools
import logging
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from mams.results import Caption, Made, Skipped
from mams_patches.data.manifest import Clip
from mams_patches.data.prefetch import prefetched
from mams_patches.data.segments import Cutting, Decoded, Span, held, open_reel
from mams_patches.data.video import Sample
from mams_patches.errors import UserError
from mams_patches.models.captioner import Captioner
from mams_patches.models.captioning import predictions
from mams_patches.models.options import Routing, Wording
from mams_patches.models.source import Source

log = logging.getLogger(__name__)
_LONG = 120  # seconds, which one sentence can hardly describe


@dataclass(frozen=True)
class Task:
    videos: Sequence[Clip]
    wording: Wording = field(default_factory=Wording)
    routing: Routing = field(default_factory=Routing)
    cutting: Cutting = field(default_factory=Cutting)
    skip_bad: bool = False
    reached: Mapping[str, float] = field(default_factory=dict)
    """By id, where the captions of a half captioned video end."""
    budgeted: Sequence[Clip] | None = None
    """The videos over which a budget holds, if those are more than `videos`."""


@dataclass(frozen=True)
class _Place:
    """Where a clip is in its video."""

    span: Span | None
    progress: float


def results(source: Source, task: Task) -> Generator[Made | Skipped, None, None]:
    """In order. Without `skip_bad`, a bad video is an error once those before it have their captions.

    The source is open between two results.
    """
    if not task.videos:
        return
    with source.open() as captioner:
        if task.routing.budget is None:
            source.prepare_for(captioner, (), task.routing, task.wording)
        else:
            everything = replace(task, videos=task.budgeted or task.videos, reached={})
            glanced = _Reader(source, captioner, everything, hints=False)
            groups = glanced.groups()
            if first := next(groups, None):
                source.prepare_for(captioner, itertools.chain([first], groups), task.routing, task.wording)
            del first
        config = captioner.mams.config if captioner.mams else None
        reader = _Reader(source, captioner, task, hints=task.cutting.segments is None)
        for row in predictions(captioner, reader.groups(), eager=True):
            while isinstance(place := reader.log.popleft(), Skipped):
                yield place
            name, text = row.pop("id"), row.pop("caption")
            start, end = (None, None) if task.cutting.is_whole or place.span is None else place.span
            yield Made(name, Caption(text, Path(name), **row, start=start, end=end), place.span, place.progress)
            # The caller may have captioned something else meanwhile, with other options.
            captioner.word(task.wording)
            if captioner.mams and config:
                captioner.mams.config = config
        yield from (each for each in reader.log if isinstance(each, Skipped))
        if reader.failure is not None:
            raise reader.failure


class _Reader:
    """Finds a bad video before the captioner does, whose batch would be lost with it."""

    def __init__(self, source: Source, captioner: Captioner, task: Task, hints: bool) -> None:
        self._source, self._task, self._hints = source, task, hints
        self._frames = captioner.adapter.slots * captioner.adapter.frames_per_slot
        self.log: deque[_Place | Skipped] = deque()
        """An entry for each clip that was read, and for each video that was skipped."""
        self.failure: UserError | None = None

    def groups(self) -> Iterator[list[Clip]]:
        """They are read in a thread beside the model."""
        return prefetched(_growing_groups(self._clips(), self._source.batch_size))

    def _clips(self) -> Iterator[Clip]:
        for video in self._task.videos:
            try:
                for clip, place in self._segments(video):
                    if not isinstance(clip, Decoded):
                        self._source.unreadable([clip], skip_bad=False)
                    self.log.append(place)
                    yield clip
            except UserError as error:
                if not self._task.skip_bad:
                    self.failure = error
                    return
                self.log.append(Skipped(video.id, str(error)))

    def _segments(self, video: Clip) -> Iterator[tuple[Clip, _Place]]:
        cutting = self._task.cutting
        if video.video is None:
            if not cutting.is_whole:
                raise UserError(f"{video.id} holds features, which have no times to cut at; give the video instead")
            yield video, _Place(None, 1)
            return
        with open_reel(video.video) as reel:
            first, last = cutting.extent(reel)
            if self._hints and last - first > _LONG:
                self._hints = False
                hint = "hint: %s gets one caption for %.1f minutes; --segments scenes gives one for each shot"
                log.warning(hint, video.id, (last - first) / 60)
            for start, end in cutting.spans(reel, self._task.reached.get(video.id)):
                clip = video if cutting.is_whole else replace(video, start=start, end=end)
                if self._source.reads == "video":
                    clip = Decoded(**vars(clip), frames=self._source.decode(reel, clip, self._frames))
                yield clip, _Place((start, end), (end - first) / (last - first))


def _growing_groups(clips: Iterable[Clip], most: int) -> Iterator[list[Clip]]:
    """The first are small, so that the first caption comes soon. A `Sample` goes alone: its frames have full size."""
    coming, count = iter(clips), 0
    for first in coming:
        size = 1 if held(first, Sample) else min(max(count, 1), most)
        count += size
        yield [first, *itertools.islice(coming, size - 1)]
