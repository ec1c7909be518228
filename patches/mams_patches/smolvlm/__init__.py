"""transformers' SmolVLM, which is pretrained and captions without a run."""
