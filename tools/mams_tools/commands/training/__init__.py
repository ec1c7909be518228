"""The commands that lead from a data set to a run and its scores."""
