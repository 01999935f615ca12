"""Adapters that take (B, S, H, D) tensors and call a kernel the way that its convention wants."""

from collections.abc import Callable
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._cases.case import Case
from .to_convention import Keywords

Run = Callable[..., Tensor]
Adapter = Callable[[Run, Case, Tensor, Tensor, Tensor, Keywords], Tensor]
_NO_SINK = -6e4  # far below every score of the sweep, and finite in f16


def _indices(like: Tensor, values: Any) -> Tensor:
    return torch.as_tensor(values, dtype=torch.int32, device=like.device)


def _paged(case: Case, k: Tensor, v: Tensor, usual_size: int) -> tuple[Tensor, Tensor, Tensor]:
    """Paged K and V caches and their block table. The pages of all sequences are shuffled among
    some that belong to none."""
    size = case.page_size or usual_size
    count = -(-case.sk // size)
    places = torch.randperm(case.batch * count + 3, generator=case.generator())[:-3]
    slots = torch.arange(count * size).clamp(max=case.sk - 1)
    k_cache, v_cache = (x.new_full((len(places) + 3, size, *x.shape[2:]), 3) for x in (k, v))
    k_cache[places], v_cache[places] = (x[:, slots].view(-1, size, *x.shape[2:]) for x in (k, v))
    return k_cache, v_cache, _indices(k, places.view(case.batch, count))


def _packed(x: Tensor, lengths: list[int]) -> Tensor:
    return torch.cat([sequence[:n] for sequence, n in zip(x, lengths, strict=True)])


def _padded(out: Tensor, case: Case) -> Tensor:
    return torch.stack([pad(x, (0, 0, 0, 0, 0, case.sq - len(x))) for x in out.split(case.q_lens)])


def _starts(like: Tensor, lengths: list[int]) -> Tensor:
    return _indices(like, [0, *accumulate(lengths)])


def _all_packed(case: Case, q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
    return [_packed(q, case.q_lens), _packed(k, case.kv_lens), _packed(v, case.kv_lens)]


def _cumulative_lengths(case: Case, like: Tensor) -> Keywords:
    return {"cu_seqlens_q": _starts(like, case.q_lens), "cu_seqlens_k": _starts(like, case.kv_lens)}


def _varlen_sizes(case: Case, like: Tensor) -> Keywords:
    longest = {"max_seqlen_q": max(case.q_lens), "max_seqlen_k": case.kv_len}
    return _cumulative_lengths(case, like) | longest


def _plain(run: Run, case: Case, q: Tensor, k: Tensor, v: Tensor, named: Keywords) -> Tensor:
    return run(q, k, v, **named)


def _bandattn(run: Run, case: Case, q: Tensor, k: Tensor, v: Tensor, named: Keywords) -> Tensor:
    if case.form == "packed":
        named = {name: x for name, x in named.items() if name not in ("q_len", "kv_len")}
        return _padded(
            run(*_all_packed(case, q, k, v), **named, **_cumulative_lengths(case, q)), case
        )
    if case.form == "paged":
        k, v, table = _paged(case, k, v, 16)
        named = {"kv_len": case.sk, **named, "block_table": table}
    return run(q, k, v, **named)


def _varlen(run: Run, case: Case, q: Tensor, k: Tensor, v: Tensor, named: Keywords) -> Tensor:
    tensors = _all_packed(case, q, k, v)
    if case.form == "paged":
        tensors[1], tensors[2], named["block_table"] = _paged(case, k, v, 256)
    return _padded(run(*tensors, *_varlen_sizes(case, q).values(), **named), case)


def _varlen_by_name(
    run: Run, case: Case, q: Tensor, k: Tensor, v: Tensor, named: Keywords
) -> Tensor:
    """FlashAttention-3 and -4 have the same names for the lengths, in different places."""
    return _padded(run(*_all_packed(case, q, k, v), **_varlen_sizes(case, q), **named), case)


def _kvcache(run: Run, case: Case, q: Tensor, k: Tensor, v: Tensor, named: Keywords) -> Tensor:
    if case.form == "paged":
        k, v, named["block_table"] = _paged(case, k, v, 256)
    return run(q, k, v, cache_seqlens=_indices(q, case.kv_lens), **named)


def _unified(run: Run, case: Case, q: Tensor, k: Tensor, v: Tensor, named: Keywords) -> Tensor:
    q, (k, v, table) = _packed(q, case.q_lens), _paged(case, k, v, 128)
    out = torch.full_like(q, torch.nan)
    sizes = _starts(q, case.q_lens), max(case.q_lens), _indices(q, case.kv_lens), case.kv_len
    scores = named.get("softmax_scale", case.dim**-0.5), True, named.get("window_size", (-1, -1))
    rest = table, named.get("logits_soft_cap", 0), None, None, None
    extras = {"alibi_slopes": named.get("alibi_slopes"), "sinks": named.get("sink_ptr")}
    run(q, k, v, out, *sizes, *scores, *rest, **extras)
    return _padded(out, case)


def _gpt_oss(run: Run, case: Case, q: Tensor, k: Tensor, v: Tensor, named: Keywords) -> Tensor:
    sinks = named.get("sinks", q.new_full((case.heads,), _NO_SINK))  # None would mean 0
    start = torch.tensor([named["start_q"]], device=q.device)
    rest = sinks.to(q.dtype), named.get("sm_scale", case.dim**-0.5), named["sliding_window"], start
    return run(q.unflatten(2, (case.kv_heads, -1)), k, v, *rest).reshape(q.shape)


def _heads_first(*tensors: Tensor) -> list[Tensor]:
    return [x.transpose(1, 2) for x in tensors]


def _sdpa(run: Run, case: Case, q: Tensor, k: Tensor, v: Tensor, named: Keywords) -> Tensor:
    grouped = {"enable_gqa": True} if case.heads != case.kv_heads else {}
    return run(*_heads_first(q, k, v), **named, **grouped).transpose(1, 2)


def _onnx(run: Run, case: Case, q: Tensor, k: Tensor, v: Tensor, named: Keywords) -> Tensor:
    q, k, v = _heads_first(q, k, v)
    if past := named.pop("past", 0):
        named["past_key"], named["past_value"] = (x[:, :, :past].contiguous() for x in (k, v))
    if "nonpad_kv_seqlen" in named:
        named["nonpad_kv_seqlen"] = torch.tensor(case.kv_lens)
    return run(q, k[:, :, past:], v[:, :, past:], **named).transpose(1, 2)


def _ggml(run: Run, case: Case, q: Tensor, k: Tensor, v: Tensor, named: Keywords) -> Tensor:
    return run(*_heads_first(q.float(), k, v), **{"scale": case.dim**-0.5, **named})


def adapter_for(convention: str, style: str) -> Adapter:
    own = {"bandattn": _bandattn, "gpt-oss": _gpt_oss, "sdpa": _sdpa, "onnx": _onnx, "ggml": _ggml}
    flash = {
        "plain": _plain,
        "varlen": _varlen,
        "varlen by name": _varlen_by_name,
        "kvcache": _kvcache,
        "unified": _unified,
    }
    return own.get(convention, flash[style])
