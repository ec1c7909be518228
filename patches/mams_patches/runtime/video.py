from mams_patches.data.video import BadVideo, Frames, Video, find_videos, read_frames, write_video

__all__ = ["BadVideo", "Frames", "Video", "find_videos", "read_frames", "write_video"]
