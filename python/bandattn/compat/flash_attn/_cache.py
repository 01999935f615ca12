"""What `flash_attn_with_kvcache` does before attention, for flash-attn 2 and 3."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from ... import append, rotary
from ..._attention import check
from .._flash_style import per_token


def capacity(k_cache: Tensor, block_table: Tensor | None) -> int:
    """The slots of one sequence."""
    return k_cache.shape[1] * (1 if block_table is None else block_table.shape[-1])


def _table_rows(table: Tensor, rows: Tensor) -> Tensor:
    try:
        return table.index_select(0, rows)
    except IndexError as error:
        raise ValueError(
            f"cache_batch_idx is {rows.tolist()}: it must list rows of page_table, "
            f"which has {len(table)}"
        ) from error


def cache_form(
    batch: int,
    k_cache: Tensor,
    v_cache: Tensor,
    lengths: Tensor | int | None,
    rows: Tensor | None,
    left_padding: Tensor | None,
    block_table: Tensor | None,
) -> tuple[Tensor, Tensor, dict[str, Any]]:
    """The caches and the options with which `attention` finds each sequence's keys."""
    if rows is not None:  # without a table, each row of the cache is one page
        block_table = rows[:, None] if block_table is None else _table_rows(block_table, rows)
    elif block_table is None:
        k_cache, v_cache = k_cache[:batch], v_cache[:batch]
    kv_len = capacity(k_cache, block_table) if lengths is None else lengths
    return (
        k_cache,
        v_cache,
        {"block_table": block_table, "kv_start": left_padding, "kv_len": kv_len},
    )


class Rotation(NamedTuple):
    cos: Tensor | None
    sin: Tensor | None
    interleaved: bool
    at: Tensor | int | None


def _rotated(
    q: Tensor, k: Tensor, rotation: Any, options: Mapping[str, Any], new_starts: Tensor | None
) -> tuple[Tensor, Tensor]:
    """q and the new keys after the rotary embedding."""
    cos, sin, interleaved, at = rotation
    starts = options.get("cu_seqlens_q")

    def rotate(x: Tensor, at: Tensor | int, cu_seqlens: Tensor | None = None) -> Tensor:
        return rotary(x, cos, sin, at=at, cu_seqlens=cu_seqlens, interleaved=interleaved)

    k = rotate(k, at, new_starts)
    if any(options.get(bound) is not None for bound in ("left", "right", "chunk")):
        return rotate(q, at, starts), k
    # Without a causal or local mask, flash-attn rotates all queries of a sequence by the same
    # position. So they are passed as the heads of one token.
    if starts is None:
        return rotate(q.flatten(1, 2)[:, None], at).view(q.shape), k
    return rotate(q[:, None], per_token(at, starts, len(q)))[:, 0], k


def append_to_cache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    at: Tensor | int | None,
    rotation: Rotation,
    options: dict[str, Any],
    new_starts: Tensor | None = None,
    qv: Tensor | None = None,
) -> tuple[Tensor, dict[str, Any]]:
    """Rotates and stores the new tokens, if there are any. A refused call writes nothing.

    Returns the queries and the options that `attention` then takes.
    """
    angles = [x for x in (rotation.cos, rotation.sin) if x is not None]
    if k is None and v is None and not angles:
        return q, options
    if k is None or v is None or at is None:
        raise ValueError(
            "k, v or rotary angles are given: that needs all of k, v and cache_seqlens"
        )
    if len(angles) == 1:
        raise ValueError("only one of rotary_cos and rotary_sin is given: give both")
    options = options | {"kv_len": at + (k.shape[1] if new_starts is None else new_starts.diff())}
    check(q, k_cache, v_cache, **options)
    if qv is not None:
        check(qv, v_cache, v_cache, **options)
    if angles:
        q, k = _rotated(q, k, rotation, options, new_starts)
    form: dict[str, Any] = {
        name: options.get(name) for name in ("block_table", "k_scale", "v_scale")
    }
    append(k_cache, v_cache, k, v, at=at, cu_seqlens=new_starts, **form)
    return q, options
