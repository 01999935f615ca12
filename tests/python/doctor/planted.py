"""Kernels with one fault each, written independently of the doctor's own list of misreadings."""

import ctypes
import multiprocessing
import tempfile
import time
from pathlib import Path

import torch


def masked(q, k, v, seen, scale=None, softcap=0.0, sinks=None, interleave=False):
    """Plain attention in the inputs' own type, for a (Sq, Sk) bool mask."""
    group = q.shape[2] // k.shape[2]
    k, v = (
        x.repeat(1, 1, group, 1) if interleave else x.repeat_interleave(group, 2) for x in (k, v)
    )
    scores = torch.einsum("bihd,bjhd->bhij", q * (scale or q.shape[-1] ** -0.5), k)
    scores = (softcap * torch.tanh(scores / softcap) if softcap else scores).masked_fill(
        ~seen, -torch.inf
    )
    sink = scores.new_full((q.shape[2],), -6e4) if sinks is None else sinks.to(q.dtype)
    weights = torch.cat([scores, sink[:, None, None].expand(*scores.shape[:3], 1)], -1).softmax(-1)
    return torch.einsum("bhij,bjhd->bihd", weights[..., :-1], v)


def band(sq, sk, offset, left, right):
    distance = torch.arange(sk) - torch.arange(sq)[:, None] - offset
    return ((distance >= -left) | (left < 0)) & ((distance <= right) | (right < 0))


def flash(change=lambda seen, **call: seen, **arithmetic):
    """A flash-attn function without ALiBi. `change` may replace its mask."""

    def kernel(q, k, v, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0):
        sq, sk = q.shape[1], k.shape[1]
        call = {
            "sq": sq,
            "sk": sk,
            "offset": sk - sq,
            "left": window_size[0],
            "right": 0 if causal else window_size[1],
        }
        given = {"scale": softmax_scale, "softcap": softcap}
        own = {name: f(given, q.shape[-1]) for name, f in arithmetic.items()}
        return masked(q, k, v, change(band(**call), **call), **given | own)

    return kernel


def gpt_oss(skips_prefix=False, sinks_times=1):
    def kernel(q, k, v, sinks, scale, window, start):
        seen = band(q.shape[1], k.shape[1], int(start), (window or 0) - 1, 0)
        seen &= torch.arange(k.shape[1]) >= int(start) * skips_prefix
        sinks = None if sinks_times is None else sinks * sinks_times
        return masked(q.flatten(2, 3), k, v, seen, scale, sinks=sinks).flatten(2)

    return kernel


right = flash()
top_left_decode = flash(lambda seen, **c: band(**c | {"offset": 0}) if c["sq"] == 1 else seen)
wide_window = flash(lambda seen, **c: band(**c | {"left": c["left"] + (c["left"] >= 0)}))
lost_partial_tile = flash(
    lambda seen, **c: seen & (torch.arange(c["sk"]) < (c["sk"] // 32 * 32 or 32))
)
skipped_prefix = gpt_oss(skips_prefix=True)
dropped_sinks = gpt_oss(sinks_times=None)


def lone_query_ignores_causal(q, k, v, is_causal=False, **options):
    causal = is_causal and q.shape[2] > 1
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal, **options)


def crashes_on_long_caches(q, k, v, **options):
    print("noise")
    if k.shape[1] == 257 and not options:
        ctypes.string_at(0)
    return right(q, k, v, **options)


def sign_of_a_hang(doctor_pid):
    return Path(tempfile.gettempdir()) / f"bandattn-planted-hang-{doctor_pid}"


def hangs_on_long_caches(q, k, v, **options):
    if k.shape[1] == 257 and not options:
        sign_of_a_hang(multiprocessing.parent_process().pid).touch()
        time.sleep(600)
    return right(q, k, v, **options)


def takes_two(q, k):
    return q
