"""Caption videos: `mams.load().caption("clip.mp4").text`. The names below are the public API."""

from mams.model import Model, load
from mams.results import Caption
from mams_patches.errors import UserError

__all__ = ["Caption", "Model", "UserError", "load"]
