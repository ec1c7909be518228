"""Cutting a long video into segments, and reading their frames while the file stays open."""

from mams_patches.data.segments.cutting import Cutting, Span
from mams_patches.data.segments.footage import Decoded, Footage, held, open_footage

__all__ = ["Cutting", "Decoded", "Footage", "Span", "held", "open_footage"]
