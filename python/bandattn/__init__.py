"""Exact flash attention that never guesses a position."""

from ._attention import attention, reference, weights
from ._cache import append, dequantize, rotary
from ._calls import call_count
from ._core import version as __version__
from ._delta_rule import delta_rule
from ._indexer import score_keys, select_keys
from ._merge import merge
from ._ranges import KeyRanges, key_ranges
from ._runtime import Info, info, set_num_threads

__all__ = [
    "Info",
    "KeyRanges",
    "__version__",
    "append",
    "attention",
    "call_count",
    "delta_rule",
    "dequantize",
    "info",
    "key_ranges",
    "merge",
    "reference",
    "rotary",
    "score_keys",
    "select_keys",
    "set_num_threads",
    "weights",
]
