"""`make test-python` runs this in each interpreter that its tests start."""

import gc

# torch and transformers make millions of objects that never die, and with the default thresholds a
# third of their import is spent looking for cycles among those.
gc.set_threshold(200_000, 20, 100)
