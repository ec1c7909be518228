"""What the backbones share."""
