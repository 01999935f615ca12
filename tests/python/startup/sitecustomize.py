"""`make test-python` runs this in each interpreter that its tests start."""

import atexit
import gc
import sys

# torch and transformers make millions of objects that never die. By default, much of the time of a
# process that only imports them is spent looking for cycles among those, at first and at the exit.
gc.set_threshold(1_000_000, 20, 100)
atexit.register(gc.freeze)
# If Triton is installed, it would then report leaks on stderr. These tests use no GPU.
sys.modules["triton"] = None
