"""The indexer of a sparse model, which scores the keys and chooses the best for each query."""

from operator import index
from typing import Any, Unpack

from . import _core
from ._arguments import convert
from ._arrays import empty, refuse_gpu, refuse_unseen, require_arrays
from ._attention import key_count
from ._calls import count_call
from ._types import AnyArray, Array, IndexerOptions


def _prepare(q: Any, k: Any, weights: Any, options: IndexerOptions) -> dict[str, Any]:
    arguments = {"q": q, "k": k, "weights": weights}
    require_arrays(arguments, *arguments)
    refuse_gpu("the indexer", q)
    refuse_unseen("the indexer", [*arguments.values(), *options.values()])
    return convert({**arguments, **options})


def _rows(q: Any, k: Any) -> tuple[int, ...]:
    """(B, Hk, Sq) or (Hk, T), and something harmless for ranks that the library will refuse."""
    return (*q.shape[:-3], *k.shape[-2:-1], *q.shape[-3:-2])


def _run(arguments: dict[str, Any], reference: bool) -> None:
    if reference:
        _core.reference_indexer(arguments)
    else:
        _core.indexer(arguments)
        count_call("indexer")


def select_keys(
    q: Array,
    k: AnyArray,
    weights: AnyArray,
    *,
    top: int,
    reference: bool = False,
    **options: Unpack[IndexerOptions],
) -> Array:
    """The `top` best keys of each query, as `key_blocks` for `attention` with `block_size=(1, 1)`.

    A visible key scores `sum(weights[h] * max(0, q[h] . k))` over the heads that read it, plus any
    additive mask. Of equal scores the earlier key wins. It runs only on the CPU.

    Args:
        q: (B, Sq, H, D) in float32, float16 or bfloat16, or with `cu_seqlens_q` (T, H, D).
        k: (B, Sk, Hk, D), in any type, format or form that `attention` takes. Most models have
            Hk = 1.
        weights: (B, Sq, H) or (T, H). Any scale belongs in them.
        top: The length of each list.
        reference: Go by the definition instead: slowly, and in float64.
        **options: The band, `mask`, `k_format`, `k_scale`, `cu_seqlens_q`, `cu_seqlens_k`,
            `block_table` and `ring`, as in `attention`. A mask broadcasts to (B, Hk, Sq, Sk).

    Returns:
        (B, Hk, Sq, top) or (Hk, T, top) in int32: positions in rising order, and then -1 where a
        query sees fewer keys.
    """
    if isinstance(top, bool) or not hasattr(top, "__index__"):
        raise TypeError(f"top is {top!r}: it must be an integer")
    if not 1 <= index(top) < 2**31:
        raise ValueError(f"top is {top}: it must be 1 to 2^31 - 1")
    arguments = _prepare(q, k, weights, options)
    lists: Array = empty(q, (*_rows(q, k), index(top)), "int32")
    _run({**arguments, "key_blocks to write": lists}, reference)
    return lists


def score_keys(
    q: Array,
    k: AnyArray,
    weights: AnyArray,
    *,
    reference: bool = False,
    **options: Unpack[IndexerOptions],
) -> Array:
    """The scores by which `select_keys` chooses, with -inf for a hidden key.

    They are (B, Hk, Sq, Sk) or (Hk, T, Sk) in float32, or from the reference in float64. The last
    axis counts `j - kv_origin`. Where the keys are not dense, it fits the longest sequence.
    """
    arguments = _prepare(q, k, weights, options)
    shape = *_rows(q, k), key_count(k, arguments)
    scores: Array = empty(q, shape, "float64" if reference else "float32")
    _run({**arguments, "scores to write": scores}, reference)
    return scores
