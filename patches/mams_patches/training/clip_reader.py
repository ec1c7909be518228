"""How a run's model reads a clip: which frames, at what size, and when each appears."""

from collections.abc import Callable, Sequence

import numpy as np

from mams_patches.data.frame_cache import FrameCache, check_videos
from mams_patches.data.manifest import Clip, video_of
from mams_patches.data.segments import Reel, held
from mams_patches.data.video import Frames, Sample, Video, read_frames
from mams_patches.errors import UserError
from mams_patches.files import cache_dir
from mams_patches.training.settings import TrainSettings


class ClipReader:
    """The middle frame of each of `settings.frames` equal parts. A backbone that reads otherwise has a subclass."""

    def __init__(self, settings: TrainSettings, size: int | None = None) -> None:
        """`size` is the side of the square that videos are scaled and cropped to as they are read."""
        self.count, self.size, self.workers = settings.frames, size, max(settings.workers, 1)
        self.cache = FrameCache(cache_dir() / "frames", self.count, size) if settings.cache_frames else None

    def unreadable(self, clips: Sequence[Clip], skip_bad: bool) -> list[Clip]:
        """The clips to leave out. Without `skip_bad`, the first of them is an error."""
        for clip in clips:
            if clip.video is None:
                raise UserError(f"clip {clip.id} has no `video`, which this backbone reads; univl reads `features`")
        return (self.cache.fill if self.cache else check_videos)(clips, self.workers, skip_bad)

    def decode(self, reel: Reel, clip: Clip) -> Frames | Sample:
        """The clip's frames, in the form that the captioner takes from a `Decoded` clip."""
        return reel.frames_at(self._moments(reel.video, clip), self.size)

    def read(self, clip: Clip) -> np.ndarray:
        """The clip's frames, uint8 [T, H, W, 3]."""
        if frames := self._stored(clip):
            return frames.pixels
        return read_frames(video_of(clip), self.count, size=self.size, start=clip.start, end=clip.end).pixels

    def times(self, clip: Clip) -> np.ndarray | None:
        """When each of those frames appears, in seconds; None where there are only features."""
        if frames := self._stored(clip):
            return frames.times
        video = Video(video_of(clip))
        return video.shown_at(self._moments(video, clip))

    def pictures(self, clip: Clip) -> np.ndarray | None:
        """The frames that a prediction's `frames` count, for display; None where there are only features."""
        return self.read(clip)

    def _stored(self, clip: Clip) -> Frames | None:
        return held(clip, Frames) or (self.cache.read(clip) if self.cache else None)

    def _moments(self, video: Video, clip: Clip) -> np.ndarray:
        return video.middles(self.count, clip.start, clip.end)


class ScriptReader(ClipReader):
    """The frames that an upstream script evaluates on."""

    def __init__(self, settings: TrainSettings, size: int | None, choose: Callable[[int, int], np.ndarray]) -> None:
        """`choose(available, count)` gives their places among the clip's frames."""
        super().__init__(settings, size)
        self.choose, self.cache = choose, None

    def read(self, clip: Clip) -> np.ndarray:
        if frames := self._stored(clip):
            return frames.pixels
        video = Video(video_of(clip))
        return video.frames_at(self._moments(video, clip), self.size).pixels

    def _moments(self, video: Video, clip: Clip) -> np.ndarray:
        start, end = video.segment(clip.start, clip.end)
        # Times are rounded to milliseconds, and the frame that appears at the end belongs to the next segment.
        first, last = np.searchsorted(video.frame_times, [start + 0.0015, end - 0.0015]) - 1
        times: np.ndarray = video.frame_times[max(first, 0) : max(first, last, 0) + 1]
        return times[self.choose(len(times), self.count)]
