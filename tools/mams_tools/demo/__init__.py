"""`mams demo`: the methods side by side on generated videos."""
