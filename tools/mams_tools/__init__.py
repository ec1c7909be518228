"""The `mams` command."""

import atexit
import gc

# Full collections, while torch is imported and again at exit, take a third of a short command's time. They are made
# rare here, since this is the first code that a command and each of its spawned processes run.
gc.set_threshold(*gc.get_threshold()[:2], 200)
atexit.register(gc.freeze)
