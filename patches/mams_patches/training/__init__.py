"""The run folder, and what goes on around a backbone's own training loop: batches, progress, saving and stopping."""
