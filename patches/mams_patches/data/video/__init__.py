"""Reading and writing video, on PyAV and Pillow."""

from mams_patches.data.video.container import BadVideo, write_video
from mams_patches.data.video.finding import find_videos, frame_files, is_frame_folder, is_video
from mams_patches.data.video.reader import Frames, Sample, Video, read_frames, sample_frames

__all__ = [
    "BadVideo",
    "Frames",
    "Sample",
    "Video",
    "find_videos",
    "frame_files",
    "is_frame_folder",
    "is_video",
    "read_frames",
    "sample_frames",
    "write_video",
]
