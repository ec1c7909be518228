"""Run first by each Python that the tests start. Full collections take a third of the time of a short torch script."""

import atexit
import gc

gc.set_threshold(50_000, 10, 200)
atexit.register(gc.freeze)
