"""The definition once more, in NumPy, so that the C reference has a check of its own."""

import numpy as np


def visible(batch, sq, sk, **options):
    """(B, Sq, Sk) bools, and the positions of the queries and of the keys."""

    def each(name, default):
        value = options.get(name)
        return np.broadcast_to(
            np.reshape(default if value is None else value, (-1, 1, 1)), (batch, 1, 1)
        )

    origin, start, q_len = each("kv_origin", 0), each("kv_start", 0), each("q_len", sq)
    kv_len = each("kv_len", origin + sk)
    i, j = np.arange(sq)[:, None], origin + np.arange(sk)
    p = i + each("q_offset", kv_len - q_len if options.get("align") == "bottom_right" else 0)
    left, right = options.get("left"), options.get("right")
    if options.get("window"):
        left, right = options["window"] - 1, 0
    if options.get("causal"):
        right = 0

    seen = (i < q_len) & (start <= j) & (j < kv_len)
    if right is not None:
        seen &= j <= p + right
    if left is not None:
        seen &= (j >= p - left) | (j < start + options.get("sink_tokens", 0))
    if chunk := options.get("chunk"):
        seen &= (j - start) // chunk == (p - start) // chunk
    if (ranges := options.get("key_range")) is not None:
        seen &= (ranges[..., :1] <= j) & (j < ranges[..., 1:])
    return seen, p, j


def define(q, k, v, *, scale=None, softcap=None, sinks=None, alibi_slopes=None, mask=None, **band):
    """The output, the LSE and the probabilities, in float64."""
    batch, sq, heads, dim = q.shape
    k, v = (np.repeat(x.astype(float), heads // x.shape[2], axis=2) for x in (k, v))
    scores = np.einsum("bihd,bjhd->bhij", q.astype(float), k) * (
        dim**-0.5 if scale is None else scale
    )
    if softcap:
        scores = softcap * np.tanh(scores / softcap)
    seen, p, j = visible(batch, sq, k.shape[1], **band)
    if alibi_slopes is not None:
        scores -= alibi_slopes[..., None, None] * abs(p - j)[:, None].astype(float)
    if mask is not None:
        scores += np.where(mask, 0, -np.inf) if mask.dtype == bool else mask
    scores = np.where(seen[:, None], scores, -np.inf)
    lse = np.logaddexp.reduce(scores, axis=-1, initial=-np.inf)
    if sinks is not None:
        lse = np.logaddexp(lse, sinks[:, None])
    weights = np.exp(scores - np.where(lse == -np.inf, 0, lse)[..., None])
    return np.einsum("bhij,bjhd->bihd", weights, v), lse, weights


def ramp(sq, sk, batch=1, heads=1, dim=64):
    """Q = 0 and V[j] = j + 1, so a row that sees keys a..b gives (a + b) / 2 + 1."""
    k = np.random.default_rng(0).standard_normal((batch, sk, 1, dim), np.float32)
    v = np.zeros_like(k) + np.arange(1, sk + 1, dtype=np.float32)[:, None, None]
    return np.zeros((batch, sq, heads, dim), np.float32), k, v


def assert_defined(out, q, k, v, lse=None, **options):
    """For torch tensors in float32, aligned bottom-right."""
    arrays = {name: x.numpy() if hasattr(x, "numpy") else x for name, x in options.items()}
    wanted = define(q.numpy(), k.numpy(), v.numpy(), align="bottom_right", **arrays)
    np.testing.assert_allclose(out.numpy(), wanted[0], atol=3e-6)
    if lse is not None:
        np.testing.assert_allclose(lse.numpy(), wanted[1], atol=3e-6)
