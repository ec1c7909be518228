"""Writing generated frames as a video."""

from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from mams_patches.errors import UserError
from mams_patches.files import atomic_path

_CONTAINERS = {".mp4": "mp4", ".mov": "mov", ".mkv": "matroska", ".avi": "avi", ".webm": "webm"}


def write_video(path: Path, pixels: np.ndarray, fps: float, lossless: bool = True) -> None:
    """Write uint8 RGB [frames, height, width, 3]. Lossless files read back exactly; browsers play only the others."""
    if pixels.dtype != np.uint8 or pixels.ndim != 4 or pixels.shape[3] != 3 or pixels.size == 0:
        raise ValueError(f"expected uint8 [frames, height, width, 3], not {pixels.dtype} {pixels.shape}")
    container_format = _CONTAINERS.get(path.suffix.lower())
    if container_format is None:
        raise UserError(f"cannot write a video called {path}. End its name with one of {', '.join(_CONTAINERS)}.")
    _, height, width, _ = pixels.shape
    codec, pixel_format, options = _encoding(container_format, lossless, even=not (height % 2 or width % 2))
    reformatter = VideoReformatter()
    with atomic_path(path) as partial, av.open(str(partial.absolute()), "w", format=container_format) as container:
        stream = container.add_stream(codec, rate=Fraction(fps).limit_denominator(1001), options=options)
        assert isinstance(stream, av.VideoStream)
        stream.width, stream.height, stream.pix_fmt = width, height, pixel_format
        stream.codec_context.thread_count = 1
        for picture in pixels:
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(picture), format="rgb24")
            container.mux(stream.encode(reformatter.reformat(frame, format=pixel_format, threads=1)))
        container.mux(stream.encode(None))


def _encoding(container_format: str, lossless: bool, even: bool) -> tuple[str, str, dict[str, str]]:
    lossy_format = "yuv420p" if even else "yuv444p"
    if container_format == "webm":
        return ("libvpx-vp9", "gbrp", {"lossless": "1"}) if lossless else ("libvpx-vp9", lossy_format, {"crf": "24"})
    if lossless:
        return "libx264rgb", "rgb24", {"qp": "0", "preset": "ultrafast"}
    return "libx264", lossy_format, {"crf": "20", "preset": "veryfast"}
