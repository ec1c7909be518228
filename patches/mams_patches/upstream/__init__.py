"""The backbones that are research repositories: their checkouts and patches, and running their scripts."""
