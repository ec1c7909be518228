"""The page for videos that are cut into segments."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from mams import Caption
from mams.results import Made
from mams.streaming import Task, results
from mams_patches.data.manifest import Clip
from mams_patches.data.segments import Cutting, open_reel
from mams_patches.errors import UserError
from mams_patches.models.source import Source
from mams_tools.captions.destination import path_of
from mams_tools.captions.formats import clock
from mams_tools.explain import pictures
from mams_tools.explain.page import render

log = logging.getLogger(__name__)


def write_timelines(source: Source, out: Path, clips: Sequence[Clip], cutting: Cutting, skip_bad: bool) -> list[Clip]:
    """Returns the videos that the page shows."""
    videos: dict[str, list[Caption]] = {}
    for result in results(source, Task(clips, cutting=cutting, skip_bad=skip_bad)):
        if isinstance(result, Made):
            videos.setdefault(result.name, []).append(result.caption)
        else:
            log.warning("skipped: %s", result.reason)
    if not (shown := [clip for clip in clips if clip.id in videos]):
        raise UserError("none of the videos can be read")
    thumbnails = {clip.id: _thumbnails(path_of(clip), videos[clip.id]) for clip in shown}
    render(source, out, "timeline.html", videos=videos, thumbnails=thumbnails, clock=clock)
    return shown


def _thumbnails(video: Path, segments: Sequence[Caption]) -> dict[float, str]:
    """Of the frames that were read, by their times."""
    found: dict[float, str] = {}
    with open_reel(video) as reel:
        for times in filter(None, (segment.times for segment in segments)):
            frames = reel.frames_at(np.array(times), pictures.THUMBNAIL)
            found.update(zip(times, map(pictures.thumbnail, frames.pixels), strict=True))
    return found
