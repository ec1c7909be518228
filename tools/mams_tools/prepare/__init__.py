"""Turning data sets, as their authors publish them, into manifests."""
