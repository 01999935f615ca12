"""Tensors that hold several of q, k and v. Every part is a view."""

from torch import Tensor


def unstack(name: str, stacked: Tensor, count: int) -> tuple[Tensor, ...]:
    if stacked.shape[-3:-2] != (count,):
        raise ValueError(
            f"{name} has shape {tuple(stacked.shape)}: it must be (..., {count}, heads, channels)"
        )
    return stacked.unbind(-3)


def split_qkv(qkv: Tensor, num_heads_q: int | None) -> tuple[Tensor, ...]:
    """qkv is (B, S, 3, H, D), or (B, S, H + 2 Hk, D) where `num_heads_q` is H."""
    if qkv.ndim != 4:
        return unstack("qkv", qkv, 3)
    heads = qkv.shape[2]
    if num_heads_q is None or not 0 < num_heads_q < heads or (heads - num_heads_q) % 2:
        raise ValueError(
            f"num_heads_q is {num_heads_q}: it must leave k and v equal shares of the {heads} "
            "heads of qkv"
        )
    kv_heads = (heads - num_heads_q) // 2
    return tuple(qkv.split([num_heads_q, kv_heads, kv_heads], 2))
