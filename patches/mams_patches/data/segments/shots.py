"""Finding where the shot changes, with FFmpeg's `scdet` filter."""

import bisect
from collections.abc import Iterable, Iterator
from fractions import Fraction

import av
import numpy as np
from av.video.reformatter import Interpolation, VideoReformatter

from mams_patches.data.segments.reel import Reel

Change = tuple[float, float]
"""A frame's time, and how abruptly it differs from the frame before, from 0 to 100."""

THRESHOLD = 8.0  # docs/folders.md says how it was chosen
_WIDTH, _HEIGHT, _FORMAT = 32, 18, "rgb24"  # so small that motion within a shot changes little
_BLOCK = 1024  # frames that are decoded in one go


def changes(reel: Reel, start: float, end: float) -> Iterator[Change]:
    graph, reformatter = av.filter.Graph(), VideoReformatter()
    graph.threads = 1
    source = graph.add_buffer(width=_WIDTH, height=_HEIGHT, format=_FORMAT, time_base=Fraction(1, 1000))
    graph.link_nodes(source, graph.add("scdet", threshold="100"), graph.add("buffersink")).configure()

    def shrink(frame: av.VideoFrame) -> np.ndarray:
        small = reformatter.reformat(frame, _WIDTH, _HEIGHT, _FORMAT, interpolation=Interpolation.AREA, threads=1)
        return small.to_ndarray().copy()

    times = reel.video.frame_times
    # A frame's score depends on the two before it.
    times = times[max(int(np.searchsorted(times, start)) - 2, 0) : np.searchsorted(times, end)]
    for first in range(0, len(times), _BLOCK):
        for picture, time in zip(*reel.decode(times[first : first + _BLOCK], shrink), strict=True):
            graph.vpush(av.VideoFrame.from_ndarray(picture, _FORMAT))
            yield round(float(time), 3), float(graph.vpull().metadata["lavfi.scd.score"])


def shot_ends(scored: Iterable[Change], start: float, end: float, least: float, most: float) -> Iterator[float]:
    """Where each segment ends. That depends only on its start, so a run that goes on from one finds the same."""
    coming, window = iter(scored), list[Change]()
    while start < end:
        horizon = start + most + least
        while (not window or window[-1][0] <= horizon) and (change := next(coming, None)):
            window.append(change)
        window = [change for change in window if change[0] > start]
        allowed = [(time, score) for time, score in window if start + least <= time <= min(horizon, end - least)]
        cuts = _strongest(allowed, least)
        if cuts and cuts[0] <= start + most:
            start = cuts[0]
        elif end <= start + most:
            start = end
        else:  # A shot that is too long is cut where it changes most.
            latest = round(min(start + most, (cuts[0] if cuts else end) - least), 3)
            late = [(score, time) for time, score in allowed if start + most / 2 <= time <= latest]
            start = max(late)[1] if late else latest
        yield start


def _strongest(scored: list[Change], least: float) -> list[float]:
    """The times of cuts that are `least` apart. Of two that are closer, the stronger stays."""
    cuts: list[float] = []
    for time, _ in sorted((each for each in scored if each[1] >= THRESHOLD), key=lambda each: -each[1]):
        if all(abs(time - cut) >= least for cut in cuts):
            bisect.insort(cuts, time)
    return cuts
