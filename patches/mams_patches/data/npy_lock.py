"""NumPy parses an array's header with `ast`, which some Python releases cannot do in two threads at once."""

import os
import threading

NPY_LOCK = threading.Lock()
if hasattr(os, "register_at_fork"):  # A loader's worker must not inherit it locked.
    os.register_at_fork(before=NPY_LOCK.acquire, after_in_parent=NPY_LOCK.release, after_in_child=NPY_LOCK.release)
