from mams_patches.errors import UserError

__all__ = ["UserError"]
