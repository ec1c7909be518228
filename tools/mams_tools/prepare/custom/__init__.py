"""Captions in any common layout. Every file becomes rows, and names.py says what their keys mean."""

from mams_tools.prepare.custom.names import Names
from mams_tools.prepare.custom.reader import Draw, read

__all__ = ["Draw", "Names", "read"]
