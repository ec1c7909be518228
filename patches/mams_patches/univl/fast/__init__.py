"""The fast path: cached decoding under upstream's rules of search."""
