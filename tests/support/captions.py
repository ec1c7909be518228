"""The generated data sets, with other captions."""

from dataclasses import replace

from mams_patches.data.manifest import read_manifest, write_manifest
from support.data import CAPTIONS


def recaptioned(manifest, out, captions, splits=("train", "val", "test")):
    """Each of the four topics gets one of `captions`."""
    new = dict(zip(CAPTIONS, captions, strict=True))
    clips = [replace(clip, captions=(new[clip.captions[0]],)) for clip in read_manifest(manifest)]
    write_manifest(out, [clip for clip in clips if clip.split in splits])
    return out
