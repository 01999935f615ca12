"""The definition in plain torch operations, so that autograd gives its gradients."""

from contextlib import contextmanager

import numpy as np
import torch

import bandattn
from definition import visible


def philox(counter, seed):
    x, key, low = list(counter), [seed % 2**32, seed >> 32], 2**32 - 1
    for _ in range(10):
        a, b = x[0] * 0xD2511F53, x[2] * 0xCD9E8D57
        x = [b >> 32 ^ x[1] ^ key[0], b & low, a >> 32 ^ x[3] ^ key[1], a & low]
        key = [key[0] + 0x9E3779B9 & low, key[1] + 0xBB67AE85 & low]
    return x


def keeps(p, j, heads, dropout, seed):
    """(B, H, Sq, Sk) bools as docs/training.md defines them, from (B, Sq, 1) and (B, 1, Sk)."""
    b, h = np.arange(len(p))[:, None, None, None], np.arange(heads)[:, None, None]
    j, p, h, b = (
        x.astype(np.uint64) for x in np.broadcast_arrays(j[:, None], p[:, None] % 2**32, h, b)
    )
    words = np.choose((j % 8 // 2).astype(int), philox((j // 8, p, h, b), seed))
    return torch.from_numpy(words >> j % 2 * 16 & 0xFFFF >= int(dropout * 65536 + 0.5))


def plain(
    q,
    k,
    v,
    *,
    scale=None,
    softcap=None,
    sinks=None,
    alibi_slopes=None,
    mask=None,
    dropout=0,
    seed=0,
    **band,
):
    """The output and the LSE of a dense call, computed in q's type."""
    batch, sq, heads, dim = q.shape
    k, v = (x.repeat_interleave(heads // x.shape[2], 2) for x in (k, v))
    scores = torch.einsum("bihd,bjhd->bhij", q, k) * (dim**-0.5 if scale is None else scale)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    seen, p, j = visible(batch, sq, k.shape[1], **band)
    hidden = torch.from_numpy(~seen[:, None])
    if alibi_slopes is not None:
        distance = torch.from_numpy(abs(p - j)[:, None])
        scores = scores - (torch.as_tensor(alibi_slopes).double()[..., None, None] * distance).to(
            q.dtype
        )
    if mask is not None and mask.dtype == torch.bool:
        hidden = hidden | ~mask
    elif mask is not None:
        scores = scores + mask.to(q.dtype)
    sink = scores.new_full((heads,), -torch.inf) if sinks is None else sinks.to(q.dtype)
    logits = torch.cat(
        [scores.masked_fill(hidden, -torch.inf), sink[:, None, None].expand(batch, -1, sq, 1)], -1
    )
    empty = (logits == -torch.inf).all(-1, keepdim=True)
    logits = logits.masked_fill(empty, 0)
    weights = logits.softmax(-1).masked_fill(empty, 0)[..., :-1]
    if dropout:
        weights = weights * keeps(p, j, heads, dropout, seed) / (1 - dropout)
    lse = logits.logsumexp(-1).masked_fill(empty[..., 0], -torch.inf)
    return torch.einsum("bhij,bjhd->bihd", weights, v), lse


def gradients(function, tensors, dtype=None):
    """The output of `function(**tensors)`, and the gradients of a fixed random loss on it."""
    leaves = {name: x.detach().to(dtype or x.dtype).requires_grad_() for name, x in tensors.items()}
    results = function(**leaves)
    results = results if isinstance(results, tuple) else (results,)
    generator = torch.Generator().manual_seed(1)
    # Eighths are exact in every type, so all callers get the same ones.
    weights = [
        (torch.randint(-8, 9, x.shape, generator=generator) / 8).to(x.dtype) for x in results
    ]
    found = torch.autograd.grad(results, list(leaves.values()), weights, materialize_grads=True)
    return {"out": results[0].detach(), **dict(zip(leaves, found, strict=True))}


def assert_same_gradients(function, definition, tensors, atol=1e-5):
    wanted = gradients(definition, tensors, torch.float64)
    torch.testing.assert_close(
        gradients(function, tensors), wanted, atol=atol, rtol=1e-5, check_dtype=False
    )


@contextmanager
def routing(routed, passed):
    """A route that must end with these counts, and with as many calls of the kernels."""
    from bandattn.compat.sdpa import route

    before = bandattn.call_count()
    with route() as calls:
        yield
    assert (calls.routed, calls.passed, bandattn.call_count() - before) == (routed, passed, routed)
