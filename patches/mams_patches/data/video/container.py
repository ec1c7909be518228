"""Opening a file as a video, or saying why it is not one."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path

import av
from av.container import InputContainer
from av.stream import Disposition

from mams_patches.data.limits import MAX_FRAME_PIXELS
from mams_patches.errors import UserError

# FFmpeg draws text files as video, and follows playlists to other files.
_NOT_VIDEO_FORMATS = {"tty", "bin", "xbin", "idf", "adf", "concat", "hls", "dash"}
_LOCAL = {"protocol_whitelist": "file"}
_SURELY_MOVING = 10  # frames

Opened = tuple[InputContainer, av.VideoStream]
Identity = tuple[str, int, int, int]


class BadVideo(UserError):
    """A video that cannot be read. `reason` completes the sentence that starts with the file's name."""

    def __init__(self, path: Path | str, reason: str = "", cure: str = "Replace the file or leave it out.") -> None:
        # A data loader raises a worker's error again from its text alone, hence the form with one argument.
        super().__init__(f"{path} {reason}. {cure}" if reason else path)
        self.path, self.reason = path, reason


@contextmanager
def open_video(path: Path) -> Iterator[Opened]:
    """FFmpeg's errors inside the block become BadVideo too."""
    try:
        if not path.is_file():
            raise BadVideo(path, "is not a file" if path.exists() else "does not exist", "Check the path.")
        if path.stat().st_size == 0:
            raise BadVideo(path, "is empty")
        limit = {"max_pixels": str(MAX_FRAME_PIXELS)}
        # An absolute name cannot be taken for a URL.
        name, options = str(path.absolute()), _LOCAL | limit
        with av.open(name, options=options, metadata_errors="ignore") as container:
            stream = _picture_stream(container, path)
            stream.codec_context.options = limit
            # Callers work on many videos at once, and threads cost more than they save on a short clip.
            stream.codec_context.thread_count = 1
            yield container, stream
    except (av.FFmpegError, OSError) as error:
        raise BadVideo(path, f"is damaged or not a video ({error.strerror})") from None


def identity_of(path: Path) -> Identity:
    """Changes whenever the file does."""
    try:
        status = path.stat()
    except OSError as error:
        raise BadVideo(path, f"cannot be opened ({error.strerror})", "Check the path.") from None
    # ctime also catches a replacement that keeps the size and the modification time, as `cp -p` can.
    return str(path.absolute()), status.st_size, status.st_mtime_ns, status.st_ctime_ns


def check_frame_size(path: Path, width: int, height: int) -> None:
    if width * height > MAX_FRAME_PIXELS:
        raise BadVideo(
            path, f"gives frames of {width} x {height}, above the limit of {MAX_FRAME_PIXELS:,} pixels", "Rescale it."
        )


def _picture_stream(container: InputContainer, path: Path) -> av.VideoStream:
    if container.format.name in _NOT_VIDEO_FORMATS:
        raise BadVideo(path, "is text, not a video")
    moving = [stream for stream in container.streams.video if not stream.disposition & Disposition.attached_pic]
    if not moving:
        raise BadVideo(path, "has only audio" if container.streams.audio else "has no video stream")
    moving = [stream for stream in moving if not stream.disposition & Disposition.timed_thumbnails] or moving
    stream = moving[0]
    if len(moving) > 1 and stream.frames < _SURELY_MOVING:
        stream = moving[_first_that_moves(identity_of(path), tuple(each.index for each in moving))]
    if stream.codec_context is None:
        raise BadVideo(path, "uses a codec that FFmpeg cannot decode", "Convert it to H.264.")
    width, height = stream.codec_context.width, stream.codec_context.height
    check_frame_size(path, *((width, height) if width else _declared_size(container, stream)))
    return stream


@lru_cache(maxsize=32)
def _first_that_moves(file: Identity, streams: tuple[int, ...]) -> int:
    """Which of `streams` is the video. A cover is often not flagged as one, so their frames are counted."""
    counts = dict.fromkeys(streams, 0)
    with av.open(file[0], options={**_LOCAL, "codec_whitelist": "none"}, metadata_errors="ignore") as container:
        for packet in container.demux():
            if packet.size and packet.stream_index in counts:
                counts[packet.stream_index] += 1
            if counts[streams[0]] >= _SURELY_MOVING:
                break
    capped = [min(count, _SURELY_MOVING) for count in counts.values()]
    return capped.index(max(capped))


def _declared_size(container: InputContainer, stream: av.VideoStream) -> tuple[int, int]:
    """A decoder wipes a size above `max_pixels`, so the header is read again with no decoder allowed."""
    with av.open(container.name, options={**_LOCAL, "codec_whitelist": "none"}, metadata_errors="ignore") as header:
        context = next((other.codec_context for other in header.streams.video if other.index == stream.index), None)
        return (context.width, context.height) if context else (0, 0)
