"""Generated videos in which each event fills one frame, and the caption names every event."""

from pathlib import Path

import numpy as np
from tqdm import tqdm

from mams_patches.data.manifest import Clip, write_manifest
from mams_patches.data.video import write_video

FRAMES, SIDE = 12, 24
FEW, MANY = (1, 2, 3), (8, 9, 10)
"""Events in a video. The small module has 6 frames: enough for the first kind, and too few for the second."""
# Captions list the colours in this order.
COLOURS = {
    "blue": (30, 60, 240),
    "brown": (140, 80, 20),
    "cyan": (20, 230, 240),
    "green": (20, 150, 40),
    "lime": (140, 250, 40),
    "magenta": (240, 30, 230),
    "orange": (255, 140, 10),
    "pink": (255, 160, 190),
    "purple": (120, 30, 170),
    "red": (230, 20, 30),
    "white": (245, 245, 245),
    "yellow": (250, 240, 40),
}


def draw_video(events: int, random: np.random.Generator) -> tuple[np.ndarray, str]:
    """Dark noise, in which `events` frames at random times each show a disc of another colour."""
    pixels = random.normal(40, 12, size=(FRAMES, SIDE, SIDE, 3))
    names = random.choice(list(COLOURS), events, replace=False)
    rows, columns = np.indices((SIDE, SIDE))
    for frame, name in zip(random.choice(FRAMES, events, replace=False), names, strict=True):
        row, column = random.uniform(9, SIDE - 10, size=2)
        pixels[frame][np.hypot(rows - row, columns - column) < random.uniform(7, 9)] += np.subtract(COLOURS[name], 40)
    return pixels.clip(0, 255).astype(np.uint8), " ".join(sorted(names))


def write_videos(folder: Path, counts: dict[str, int], seed: int) -> Path:
    """Write `counts[split]` videos, alternately with few and many events. Returns their manifest."""
    random, clips = np.random.default_rng(seed), []
    places = [(split, index) for split, count in counts.items() for index in range(count)]
    for split, index in tqdm(places, desc="writing videos", unit="video", leave=False, disable=None):
        pixels, caption = draw_video(random.choice(MANY if index % 2 else FEW), random)
        clip = Clip(f"{split}-{index:04d}", split, (caption,), video=folder / "videos" / f"{split}-{index:04d}.mkv")
        assert clip.video is not None
        write_video(clip.video, pixels, fps=4)
        clips.append(clip)
    write_manifest(folder / "manifest.jsonl", clips)
    return folder / "manifest.jsonl"
