"""Finding the reference clip that a prediction means: by its id, or else by its video and times."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path

from mams_patches.data.fields import some_of, without_extension
from mams_patches.data.manifest import Clip
from mams_patches.errors import UserError

_TOLERANCE_SECONDS = 0.011  # times may have been rounded to hundredths


class ClipFinder:
    def __init__(self, clips: Sequence[Clip]) -> None:
        self.ids = {clip.id for clip in clips}
        self._by_bare_id: dict[str, list[Clip]] = defaultdict(list)
        self._by_stem: dict[str, list[Clip]] = defaultdict(list)
        for clip in clips:
            self._by_bare_id[without_extension(clip.id)].append(clip)
            for stem in {_parts(name)[0] for name in _names(clip)}:
                self._by_stem[stem].append(clip)

    def find(self, name: str, video: str | None, start: float | None, end: float | None, where: str) -> str:
        """The clip's id. A prediction that matches none keeps its name, to be reported with the other extra ones."""
        by_id = self._by_bare_id.get(without_extension(name), [])
        if len(by_id) == 1 and name != video:
            return by_id[0].id
        of_video = self._of_video(video or name) or self._of_video(name)
        found = [clip for clip in of_video if _has_times(clip, video or name, start, end)]
        if len(found) > 1:  # the whole video, and a segment from its start
            found = [clip for clip in found if (clip.end is None) == (end is None)] or found
        if not found and end is None and not (found := by_id) and of_video and start is None:
            raise UserError(
                f"{where}: {name} is a whole video, but the references are segments of it "
                f"({some_of([clip.id for clip in of_video], 3)}). Give each prediction its id, or start and end."
            )
        if len(found) > 1:
            raise UserError(
                f"{where}: {name} could be any of the clips {some_of([clip.id for clip in found], 3)}. "
                "Give the clip's id, or more of the video's path."
            )
        if found:
            return found[0].id
        return name if end is None or not self.ids else f"{name} from {start or 0:g} to {end:g} s"

    def ids_of(self, video: str) -> list[str]:
        return [clip.id for clip in self._of_video(video)]

    def _of_video(self, video: str) -> list[Clip]:
        """The clips of that very file, or else those whose path or id shares the longest ending with it."""
        parts = _parts(video)
        clips = self._by_stem.get(parts[0], [])
        if len(clips) < 2:
            return clips
        real = os.path.realpath(video)

        def likeness(clip: Clip) -> tuple[bool, int, bool]:
            shared = max(_shared_length(parts, _parts(name)) for name in _names(clip))
            if clip.video is None:
                return False, shared, False
            # A bare name says nothing of its folder, though the working folder may hold such a file.
            is_file = len(parts) > 1 and os.path.realpath(clip.video) == real
            return is_file, shared, clip.video.name == Path(video).name

        likenesses = [likeness(clip) for clip in clips]
        best = max(likenesses)
        return [clip for clip, found in zip(clips, likenesses, strict=True) if found == best]


def _names(clip: Clip) -> list[str]:
    if clip.video:
        return [clip.id, str(clip.video)]
    # Without --videos, `mams prepare` leaves the video's name only in a segment's id, VIDEO_N.
    video, _, number = clip.id.rpartition("_")
    return [clip.id, video] if video and number.isdecimal() and (clip.start or clip.end) else [clip.id]


def _parts(name: str) -> list[str]:
    """The stem, and then the folders outwards."""
    path = unicodedata.normalize("NFC", name).replace("\\", "/").rstrip("/")
    return without_extension(path).split("/")[::-1]


def _shared_length(first: list[str], second: list[str]) -> int:
    return sum(1 for _ in takewhile(bool, map(str.__eq__, first, second)))


def _has_times(clip: Clip, video: str, start: float | None, end: float | None) -> bool:
    is_named_after_clip = _parts(video)[0] == clip.id and not (clip.video and clip.video.stem == clip.id)
    if is_named_after_clip and start is None and end is None:
        return True  # such a file holds only that segment
    if abs((clip.start or 0) - (start or 0)) > _TOLERANCE_SECONDS:
        return False
    return clip.end is None or (end is not None and abs(clip.end - end) <= _TOLERANCE_SECONDS)
