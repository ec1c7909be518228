"""Building the model from pretrained weights and checkpoints."""
