"""The run folder: its record, settings and checkpoints."""
