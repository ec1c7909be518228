"""MAMS on transformers' `GitForCausalLM`. The names below are the public API; docs/git.md shows them in use."""

from mams_patches.attached.model import remove, save
from mams_patches.git.api import attach, calibrate, load

__all__ = ["attach", "calibrate", "load", "remove", "save"]
