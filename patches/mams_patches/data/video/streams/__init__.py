"""Video files, which FFmpeg reads."""

from mams_patches.data.video.streams.source import StreamSource

__all__ = ["StreamSource"]
