"""Captioning with a built model: the way from a clip to its text, and weights."""
