"""MAMS on transformers' `GitForCausalLM`. The names below are the public API; docs/git.md shows them in use."""

from mams_patches.git.api import attach, calibrate, load, remove, save

__all__ = ["attach", "calibrate", "load", "remove", "save"]
