"""Joining partial results."""

from collections.abc import Iterable

from . import _core
from ._arguments import convert
from ._arrays import empty, lend, lse_shape, require_arrays
from ._types import Array, Values


def merge(
    outs: Iterable[Array], lses: Iterable[Array], sinks: Values | None = None
) -> tuple[Array, Array]:
    """Join results for the same queries over disjoint keys into one `(out, lse)`.

    Make the parts without sinks and give those here, so that they count once. A part whose LSE is
    -inf counts for nothing. The output has the first part's type.
    """
    parts = {"outs": list(outs), "lses": list(lses)}
    if not 0 < len(parts["outs"]) == len(parts["lses"]):
        raise ValueError(
            f"outs has {len(parts['outs'])} parts and lses has {len(parts['lses'])}: "
            "they must have the same number, and at least one"
        )
    named = {f"{name}[{n}]": x for name, arrays in parts.items() for n, x in enumerate(arrays)}
    require_arrays(named, *named)
    first = parts["outs"][0]
    out, lse = empty(first, first.shape), empty(first, lse_shape(first), "float32")
    lent = tuple(lend(name, array) for name, array in named.items())
    _core.merge(lent, convert({"out": out, "lse": lse, "sinks": sinks}))
    return out, lse
