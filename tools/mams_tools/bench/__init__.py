"""`mams bench`: a pretrained model on real clips, or upstream's decoder against the fast path."""
