"""`mams regress`: the regression test, on a user's own checkout, weights, data and GPU."""
