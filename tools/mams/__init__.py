"""Caption videos: `mams.load().caption("clip.mp4").text`. The names below are the public API."""

from mams.model import Caption, Model, load
from mams_patches.errors import UserError

__all__ = ["Caption", "Model", "UserError", "load"]
