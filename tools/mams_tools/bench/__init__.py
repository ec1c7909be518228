"""`mams bench`: upstream's decoder against the fast path, with and without MAMS."""
