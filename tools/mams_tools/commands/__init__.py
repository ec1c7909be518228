"""One module per group of commands. They import torch only inside a command, to keep `--help` quick."""
