"""Running the jobs, each in its own process, on this machine or through Slurm."""
