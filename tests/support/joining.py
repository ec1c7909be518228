"""Several clips as one video."""

import av
import numpy as np

from mams_patches.data.video import write_video


def join(videos, out, size, fps=3):
    """Returns where each ends."""
    parts = []
    for video in videos:
        with av.open(video) as file:
            frames = file.decode(video=0)
            parts.append([frame.to_ndarray(width=size[0], height=size[1], format="rgb24") for frame in frames])
    write_video(out, np.concatenate(parts), fps, lossless=False)
    return np.cumsum([len(part) for part in parts]) / fps
