"""Calling someone's function in its own convention, on dense (1, S, H, D) tensors."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ._case import Case, Form, UsageError
from ._spelling import Keywords, keeps_bounds, spell

CONVENTIONS = ("flash-attn", "aiter", "gpt-oss", "sdpa", "onnx", "bandattn")
_PAGE_SIZES = {"flash-attn": 256, "aiter": 128, "bandattn": 16}
_NEIGHBOUR = 5  # tokens of another sequence, before the case's own in a packed call


def style_of(function: Callable[..., Any], convention: str) -> str:
    """Which of a convention's functions this is: "plain", "varlen", "kvcache" or "unified"."""
    if convention not in CONVENTIONS:
        raise UsageError(
            f"the convention is {convention!r}: it must be one of {', '.join(CONVENTIONS)}"
        )
    try:
        signature = inspect.signature(function)
    except ValueError:  # a built-in need not have one
        return "plain"
    marks = {"seqused_k": "unified", "cache_seqlens": "kvcache", "max_seqlen_q": "varlen"}
    style = next((style for name, style in marks.items() if name in signature.parameters), "plain")
    count = 7 if convention == "gpt-oss" else {"varlen": 7, "unified": 16}.get(style, 3)
    try:
        signature.bind_partial(*[None] * count)
    except TypeError as error:
        raise UsageError(
            f"a {convention} function takes {count} arguments by position, "
            f"and this one takes {signature}"
        ) from error
    return style


def _in_pages(x: Tensor, size: int) -> Tensor:
    """The last page comes first."""
    padded = torch.nn.functional.pad(x[0], (0, 0, 0, 0, 0, -x.shape[1] % size))
    return padded.view(-1, size, *x.shape[2:]).flip(0)


def _after_a_neighbour(x: Tensor) -> Tensor:
    return torch.cat([x.new_ones(_NEIGHBOUR, *x.shape[2:]), x[0]])


@dataclass
class Kernel:
    function: Callable[..., Any]
    convention: str
    style: str
    dtype: torch.dtype = torch.float32
    device: str = "cpu"

    def keywords(self, case: Case) -> Keywords | None:
        """None if this function cannot be asked for the case."""
        forms: dict[str, tuple[Form, ...]] = {
            "varlen": ("packed", "paged"),
            "kvcache": ("dense", "paged"),
            "unified": ("paged",),
        }
        if self.convention != "bandattn" and case.form not in forms.get(self.style, ("dense",)):
            return None
        has_lengths = (
            self.convention in ("bandattn", "onnx")
            or self.style == "kvcache"
            or case.form == "paged"
        )
        keywords = spell(self.convention, case.options, case.sq, case.sk)
        if keywords is None or ("kv_len" in case.options and not has_lengths):
            return None
        if not keeps_bounds(self.convention, case.options, keywords):
            return None  # a fault would be named after arguments that the kernel never got
        if self.style == "unified" and (
            not keywords.get("causal") or "sink_tokens" in case.options
        ):
            return None
        return None if self.style == "plain" and "logits_soft_cap" in keywords else keywords

    def __call__(self, case: Case, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Takes and gives f32 on the CPU."""
        keywords = self.keywords(case)
        assert keywords is not None
        named = {
            name: torch.tensor(x, device=self.device) if isinstance(x, list) else x
            for name, x in keywords.items()
        }
        if "attn_mask" in named:
            named["attn_mask"] = named["attn_mask"].repeat(case.sq, 1)
        calls = {
            "bandattn": self._bandattn,
            "gpt-oss": self._gpt_oss,
            "sdpa": self._sdpa,
            "onnx": self._onnx,
        }
        q, k, v = (x.to(self.device, self.dtype) for x in (q, k, v))
        out: Tensor = calls.get(self.convention, self._flash_style)(case, q, k, v, named)
        if out.shape[-3:] != q.shape[1:]:
            raise ValueError(
                f"its output has shape {tuple(out.shape)}, for queries of {tuple(q.shape)}"
            )
        return out.reshape(q.shape).float().cpu()

    def _run(self, *arguments: Any, **keywords: Any) -> Any:
        result = self.function(*arguments, **keywords)
        return result[0] if isinstance(result, (tuple, list)) else result

    def _indices(self, *values: int) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def _paged(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        k, v = (_in_pages(x, _PAGE_SIZES[self.convention]) for x in (k, v))
        return k, v, self._indices(*reversed(range(len(k))))[None]

    def _starts(self, length: int) -> Tensor:
        return self._indices(0, _NEIGHBOUR, _NEIGHBOUR + length)

    def _bandattn(self, case: Case, q: Tensor, k: Tensor, v: Tensor, named: Keywords) -> Any:
        if case.form == "paged":
            k, v, table = self._paged(k, v)
            named = {"kv_len": case.sk, **named, "block_table": table}
        if case.form != "packed":
            return self._run(q, k, v, **named)
        starts = {"cu_seqlens_q": self._starts(case.sq), "cu_seqlens_k": self._starts(case.sk)}
        return self._run(*map(_after_a_neighbour, (q, k, v)), **named, **starts)[_NEIGHBOUR:]

    def _flash_style(self, case: Case, q: Tensor, k: Tensor, v: Tensor, named: Keywords) -> Any:
        length = case.options.get("kv_len", case.sk)
        if case.form == "packed":
            sizes = (
                self._starts(case.sq),
                self._starts(case.sk),
                max(case.sq, _NEIGHBOUR),
                max(case.sk, _NEIGHBOUR),
            )
            return self._run(*map(_after_a_neighbour, (q, k, v)), *sizes, **named)[_NEIGHBOUR:]
        if case.form == "paged":
            k, v, named["block_table"] = self._paged(k, v)
        if self.style == "kvcache":
            return self._run(q, k, v, cache_seqlens=self._indices(length), **named)
        if self.style == "varlen":
            return self._run(
                q[0],
                k,
                v,
                self._indices(0, case.sq),
                self._indices(0, length),
                case.sq,
                length,
                **named,
            )
        if self.style == "plain":
            return self._run(q, k, v, **named)
        out = torch.empty_like(q[0])
        sizes = self._indices(0, case.sq), case.sq, self._indices(length), length  # type: ignore[assignment]
        scale, window = (
            named.get("softmax_scale", case.dim**-0.5),
            named.get("window_size", (-1, -1)),
        )
        rest = named["block_table"], named.get("logits_soft_cap", 0), None, None, None
        extras = {"alibi_slopes": named.get("alibi_slopes"), "sinks": named.get("sink_ptr")}
        self._run(q[0], k, v, out, *sizes, scale, True, window, *rest, **extras)
        return out

    def _gpt_oss(self, case: Case, q: Tensor, k: Tensor, v: Tensor, named: Keywords) -> Any:
        sinks = named.get("sinks", q.new_full((case.heads,), -1e4)).to(
            self.dtype
        )  # None would mean 0
        start = torch.tensor([named["start_q"]], device=self.device)
        scale = named.get("sm_scale", case.dim**-0.5)
        out = self._run(
            q.unflatten(2, (case.kv_heads, -1)), k, v, sinks, scale, named["sliding_window"], start
        )
        return out.unflatten(-1, (case.heads, -1))

    def _sdpa(self, case: Case, q: Tensor, k: Tensor, v: Tensor, named: Keywords) -> Any:
        grouped = {"enable_gqa": True} if case.heads != case.kv_heads else {}
        return self._run(*(x.transpose(1, 2) for x in (q, k, v)), **named, **grouped).transpose(
            1, 2
        )

    def _onnx(self, case: Case, q: Tensor, k: Tensor, v: Tensor, named: Keywords) -> Any:
        if past := named.pop("past", 0):
            named |= {
                "past_key": k[:, :past].transpose(1, 2),
                "past_value": v[:, :past].transpose(1, 2),
            }
        if "nonpad_kv_seqlen" in named:
            named["nonpad_kv_seqlen"] = torch.tensor([named["nonpad_kv_seqlen"]])
        arrays = (
            x.transpose(1, 2).contiguous().numpy(force=True) for x in (q, k[:, past:], v[:, past:])
        )
        named = {
            name: x.contiguous().numpy(force=True) if isinstance(x, Tensor) else x
            for name, x in named.items()
        }
        return torch.tensor(self._run(*arrays, **named)).transpose(1, 2)
