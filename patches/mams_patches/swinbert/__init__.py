"""MAMS in SwinBERT."""
