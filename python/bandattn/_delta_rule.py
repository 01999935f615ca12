"""The gated delta rule: linear attention, whose cache is a state of fixed size."""

from typing import Any

from . import _core
from ._arguments import convert
from ._arrays import empty, mark_written, refuse_gpu, refuse_unseen, require_arrays
from ._calls import count_call
from ._types import AnyArray, Array, Values


def _state_shape(q: Any, v: Any, cu_seqlens: Any) -> tuple[int, ...]:
    """(B, H, D, Dv), and something harmless for ranks that the library will refuse."""
    if cu_seqlens is not None:
        batch = tuple(max(size - 1, 0) for size in cu_seqlens.shape[:1])
    else:
        batch = q.shape[:1] if q.ndim == 4 else ()
    return (*batch, *v.shape[-2:-1], *q.shape[-1:], *v.shape[-1:])


def delta_rule(
    q: Array,
    k: AnyArray,
    v: AnyArray,
    gate: AnyArray,
    beta: AnyArray,
    *,
    state: AnyArray | None = None,
    scale: float | None = None,
    cu_seqlens: Values | None = None,
    normalize: bool = False,
    state_out: Array | None = None,
    reference: bool = False,
) -> tuple[Array, Array]:
    """The gated delta rule, on the CPU and without gradients. For each head, token by token:

        S = exp(gate) * S;  S += outer(k, beta * (v - S.T @ k));  out = scale * S.T @ q

    Cutting a sequence into calls at any point gives the same bits.

    Args:
        q: (B, S, Hk, D) in float32, float16 or bfloat16, with any strides.
        k: In q's shape.
        v: (B, S, H, Dv). Head h reads q and k on head `h // (H // Hk)`.
        gate: The logarithm of the decay: (B, S, H), or (B, S, H, D) for each channel of the keys.
        beta: (B, S, H).
        state: (B, H, D, Dv) in float32: S before the first token. The default is zeros.
        scale: The default is `1 / sqrt(D)`.
        cu_seqlens: (B + 1) cumulative lengths. The five tensors are then packed, (T, ...).
        normalize: First divide q and k by `sqrt(sum of squares + 1e-6)`, as most models do.
        state_out: Where to write the last state. It may be `state`.
        reference: Go by the definition instead: slowly, and in float64, which it also returns.

    Returns:
        The output, in v's shape and in q's type and library, and the state after the last token.
    """
    # Not locals(), to which torch.compile adds its own.
    arguments = {
        "q": q,
        "k": k,
        "v": v,
        "gate": gate,
        "beta": beta,
        "state": state,
        "scale": scale,
        "cu_seqlens": cu_seqlens,
        "normalize": normalize,
        "state_out": state_out,
    }
    require_arrays(arguments, "q", "k", "v", "gate", "beta")
    require_arrays(arguments, *(x for x in ("state", "state_out") if arguments[x] is not None))
    refuse_gpu("the delta rule", q)
    refuse_unseen("the delta rule", arguments.values())
    converted, wide = convert(arguments), "float64" if reference else None
    out: Array = empty(q, v.shape, wide)
    if state_out is None:
        state_out = empty(q, _state_shape(q, v, converted.get("cu_seqlens")), wide or "float32")
    converted |= convert({"out": out, "state_out": state_out})
    if reference:
        _core.reference_delta_rule(converted)
    else:
        _core.delta_rule(converted)
        count_call("delta_rule")
    mark_written(arguments["state_out"])
    return out, state_out
