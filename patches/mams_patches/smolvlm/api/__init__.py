"""Adding MAMS to a `SmolVLMForConditionalGeneration` that the user already has."""
