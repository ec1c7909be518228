"""The import paths that release 0.1 documented. Nothing in the project uses them."""
