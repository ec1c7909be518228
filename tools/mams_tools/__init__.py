"""The `mams` command."""
