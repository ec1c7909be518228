"""What a patched script gets at run time."""
