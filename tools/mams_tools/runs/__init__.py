"""Making, training and evaluating run folders, for any backbone."""
