"""What goes on around a backbone's own training loop: batches, progress, checkpoints and stopping."""
