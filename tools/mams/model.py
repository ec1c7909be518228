"""A loaded model, and its captions."""

import logging
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypedDict, Unpack, overload

from mams.inputs import Video, array_clip, file_clips, is_one_video
from mams.results import Caption, Made, Skipped
from mams_patches.data.manifest import Clip
from mams_patches.data.segments import Cutting
from mams_patches.data.video import is_frame_folder
from mams_patches.errors import UserError, exit_status
from mams_patches.models.options import Decoder, Detail, Loading, Precision, Routing, Wording

if TYPE_CHECKING:
    from mams_patches.models.source import Source

log = logging.getLogger(__name__)


class Options(TypedDict, total=False):
    """As the options of `mams caption`. `fps` is an array's frames a second, 1 by default."""

    detail: Detail | None
    prompt: str | None
    max_tokens: int | None
    beams: int | None
    module: str | None
    budget: float | None
    small_share: float | None
    segments: Literal["scenes"] | float | None
    start: float | None
    end: float | None
    min_length: float | None
    max_length: float | None
    skip_bad: bool
    fps: float


class Model:
    """`load` makes one. Use it from one thread at a time."""

    def __init__(self, source: "Source") -> None:
        self._source = source

    def __repr__(self) -> str:
        return f"<mams.Model {self._source.name}: {self._source.describe()}>"

    @overload
    def caption(self, videos: Video, /, **options: Unpack[Options]) -> Caption: ...  # type: ignore[overload-overlap]
    @overload
    def caption(self, videos: Iterable[Video], /, **options: Unpack[Options]) -> list[Caption]: ...
    def caption(self, videos: Any, /, **options: Unpack[Options]) -> Caption | list[Caption]:
        """One caption for a file, or a folder or array of frames; a list for a list, which may name any folder."""
        if not is_one_video(videos):
            return list(self.stream(videos, **options))
        if isinstance(videos, str | os.PathLike):
            path = Path(os.path.expanduser(videos))  # noqa: PTH111
            if path.is_dir() and not is_frame_folder(path):
                raise UserError(f"{videos} is a folder, and not of frames; put it in a list to get a list of captions")
        if options.get("segments") is not None:
            raise UserError("segments give several captions; put the video in a list, or use stream")
        (caption,) = self.stream([videos], **options)
        return caption

    def stream(self, videos: Video | Iterable[Video], /, **options: Unpack[Options]) -> Iterator[Caption]:
        """The same captions in the same order, each as soon as it is made."""
        from mams.streaming import Task, results

        for name in sorted(options.keys() - Options.__annotations__.keys()):
            raise TypeError(f"unknown option {name!r}; choose from {', '.join(Options.__annotations__)}")
        wording, routing, cutting = (_chosen(kind, options) for kind in (Wording, Routing, Cutting))
        with tempfile.TemporaryDirectory() as temporary, _as_user_errors():
            self._source.routed(routing)
            clips, arrays = _clips(videos, Path(temporary), options.get("fps", 1.0))
            coming = results(self._source, Task(clips, wording, routing, cutting, options.get("skip_bad", False)))
            skipped = 0
            # The caller's code must not run while upstream's script has the working folder and stdout.
            for result in coming if self._source.stays_open else _afterwards(coming):
                if isinstance(result, Made):
                    yield replace(result.caption, video=None) if result.name in arrays else result.caption
                else:
                    log.warning("skipped: %s", result.reason)
                    skipped += 1
            if skipped and skipped == len(clips):
                raise UserError(f"none of the {skipped} videos can be read")


def load(
    name: str | os.PathLike[str] | None = None,
    *,
    device: str = "auto",
    precision: Precision = "auto",
    glance: str | os.PathLike[str] | None = None,
    checkout: str | os.PathLike[str] | None = None,
    decoder: Decoder = "fast",
    settings: Mapping[str, Any] | None = None,
) -> Model:
    """A hub name, a model's folder, a run or an upstream script's checkpoint; by default SmolVLM2-256M.

    The rest are as in `mams caption`, where `settings` is `--set`.
    """
    from mams_patches.sources import find_source  # It imports torch, which takes seconds.

    folder, look = None if checkout is None else Path(checkout), None if glance is None else os.fspath(glance)
    loading = Loading(str(device), precision, look, folder, decoder, settings)
    with _as_user_errors():
        source = find_source(None if name is None else os.path.expanduser(name), loading)  # noqa: PTH111
        if source.stays_open:
            with source.open():
                pass
    return Model(source)


def _chosen(kind: Any, options: Options) -> Any:
    return kind(**{each.name: options.get(each.name) for each in fields(kind)})


def _afterwards(coming: Iterator[Made | Skipped]) -> Iterator[Made | Skipped]:
    """Once all are made. Those before a bad video are not lost."""
    made: list[Made | Skipped] = []
    try:
        made.extend(coming)
    except UserError:
        yield from made
        raise
    yield from made


def _clips(videos: Any, folder: Path, fps: float) -> tuple[list[Clip], set[str]]:
    """The clips, and the ids of those that came from arrays."""
    clips, arrays = [], set()
    for index, video in enumerate([videos] if is_one_video(videos) else videos):
        if isinstance(video, str | os.PathLike):
            clips += file_clips([Path(video)])
        else:
            clips.append(array_clip(video, folder / f"array {index}", fps))
            arrays.add(clips[-1].id)
    return clips, arrays


@contextmanager
def _as_user_errors() -> Iterator[None]:
    """So that a caller has one exception to catch, and need not know of `mams_core.ConfigError`."""
    try:
        yield
    except ValueError as error:
        if exit_status(error) is None:
            raise
        raise UserError(str(error)) from error
