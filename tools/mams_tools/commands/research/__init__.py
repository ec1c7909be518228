"""The commands for work on the paper and its backbones."""
