"""From captions to token ids and back, so that a learnt caption comes back as it was written."""
