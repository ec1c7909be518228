"""Upstream checkouts, and the series of add-only patches that each one takes."""
