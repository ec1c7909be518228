import gc
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from mams_patches.data.manifest import load_feature_file


def test_threads_can_read_arrays_at_once(tmp_path):
    """Python 3.11.7 raises a SystemError when a collection lets another thread into `ast`, at another depth."""
    np.save(path := tmp_path / "rows.npy", np.ones((2, 3), np.float32))

    def read(depth):
        return read(depth - 1) if depth else load_feature_file(path).sum()

    def let_others_run(phase, details):
        time.sleep(1e-5)

    thresholds = gc.get_threshold()
    gc.set_threshold(1, 10**6, 10**6)
    gc.callbacks.append(let_others_run)
    try:
        with ThreadPoolExecutor(4) as pool:
            sums = list(pool.map(read, range(40)))
    finally:
        gc.callbacks.remove(let_others_run)
        gc.set_threshold(*thresholds)
    assert sums == [6] * 40
