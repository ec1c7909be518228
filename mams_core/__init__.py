"""The MAMS method."""
