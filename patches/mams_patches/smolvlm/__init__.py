"""transformers' SmolVLM, which is pretrained and captions without a run.

The names below are the public API for adding MAMS to it in your own training code; docs/trainer.md shows them in use.
"""

from mams_patches.attached.model import calibrate, save
from mams_patches.smolvlm.api.collator import Collator
from mams_patches.smolvlm.api.model import attach, load, remove

__all__ = ["Collator", "attach", "calibrate", "load", "remove", "save"]
