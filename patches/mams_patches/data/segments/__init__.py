"""Cutting a long video into segments, and reading their frames while the file stays open."""

from mams_patches.data.segments.cutting import Cutting, Span
from mams_patches.data.segments.reel import Decoded, Reel, held, open_reel

__all__ = ["Cutting", "Decoded", "Reel", "Span", "held", "open_reel"]
