"""Fine-tuning SmolVLM with LoRA, and captioning with the result."""
