"""`mams caption`: a job that writes each caption as it is made, and goes on where it stopped."""
