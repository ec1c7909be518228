"""What every command shares: its place in `--help`, `--quiet` and `--config`."""
