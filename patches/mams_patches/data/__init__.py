"""Users' files: manifests, predictions and video."""
