"""MAMS in mPLUG-2."""
