"""Small generated data sets in which the caption can be read off the clip."""

import numpy as np

from mams_patches.data.manifest import Clip, write_manifest
from mams_patches.data.video import write_video

CAPTIONS = ("a red ball rolls", "the green frog sits on a leaf", "blue water", "a yellow bird flies over the old barn")
COLOURS = ((230, 30, 30), (30, 200, 30), (30, 30, 230), (230, 230, 30))
SPLITS = ("train",) * 16 + ("val",) * 4 + ("test",) * 3


def make_manifest(folder, kind):
    """16, 4 and 3 clips of `kind` "features" (5 to 12 rows of width 12) or "videos" (12 frames of 48 pixels)."""
    folder.mkdir(parents=True, exist_ok=True)
    random = np.random.default_rng(0)
    clips = []
    for index, split in enumerate(SPLITS):
        topic, name = index % len(CAPTIONS), f"{split}-{index}"
        if kind == "features":
            rows = random.normal(size=(5 + index % 8, 12)).astype(np.float32)
            rows[:, topic] += 4
            np.save(folder / f"{name}.npy", rows)
            source = {"features": folder / f"{name}.npy"}
        else:
            pixels = np.clip(random.normal(COLOURS[topic], 25, size=(12, 48, 48, 3)), 0, 255).astype(np.uint8)
            write_video(folder / f"{name}.mkv", pixels, 6)
            source = {"video": folder / f"{name}.mkv"}
        clips.append(Clip(name, split, (CAPTIONS[topic], f"{CAPTIONS[topic]} again"), **source))
    write_manifest(folder / "manifest.jsonl", clips)
    return folder / "manifest.jsonl"
