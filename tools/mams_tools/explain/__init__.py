"""`mams explain`: one self-contained HTML page on what a run's router does."""
