"""`mams reproduce`: the paper's experiments, from their declaration to the report."""
