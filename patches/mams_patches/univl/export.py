"""Clips as the files of upstream's `youcook` loader.

Its `msrvtt` loader is no use here: that splits by position, so it would train on any test clip among the first 6,513.
"""

import pickle
from collections.abc import Sequence
from pathlib import Path

from mams_patches.data.manifest import Clip
from mams_patches.files import atomic_path, write_text
from mams_patches.univl.rows import model_rows
from mams_patches.univl.settings import UniVLSettings

IDS, TEXTS, FEATURES = "clips.csv", "texts.pickle", "features.pickle"


def export_clips(folder: Path, clips: Sequence[Clip], settings: UniVLSettings, *, with_captions: bool) -> None:
    """Each clip becomes a video with one segment per caption, or else one segment with an empty caption."""
    # Users' ids stay out of the csv, where pandas would take 007 for a number and NA for nothing.
    named = {f"clip{index}": clip for index, clip in enumerate(clips)}
    features = {name: model_rows(settings, clip) for name, clip in named.items()}
    texts = {}
    for name, clip in named.items():
        captions = list(clip.captions) if with_captions else [""]
        segment = {"start": 0, "end": len(features[name]), "transcript": clip.transcript or settings.missing_transcript}
        texts[name] = {"text": captions, **{key: [value] * len(captions) for key, value in segment.items()}}
    write_text(folder / IDS, "video_id,feature_file\n" + "".join(f"{name},{name}\n" for name in named))
    for file, content in ((TEXTS, texts), (FEATURES, features)):
        with atomic_path(folder / file) as partial, partial.open("wb") as stream:
            pickle.dump(content, stream)
