"""Checking a function's real calls against what the model should do."""

import warnings
from collections.abc import Callable
from functools import partial, update_wrapper
from pathlib import Path
from pkgutil import resolve_name
from typing import Any
from uuid import uuid4

import torch
from torch import Tensor

from .. import ops  # noqa: F401
from .._attention import check
from .._torch_private import TorchDispatchMode
from ..ops._schema import NAMES
from ._cases.case import Options, UsageError, canonical_options
from ._conventions.signature import style_of
from ._explain import Explanation, explain_tensors, overridden
from ._files import save

# By name, since importing them all takes seconds.
_FRONT_ENDS = {
    ("bandattn", "plain"): "bandattn:attention",
    ("flash-attn", "plain"): "bandattn.compat.flash_attn:flash_attn_func",
    ("flash-attn", "varlen"): "bandattn.compat.flash_attn:flash_attn_varlen_func",
    ("flash-attn", "kvcache"): "bandattn.compat.flash_attn:flash_attn_with_kvcache",
    ("aiter", "plain"): "bandattn.compat.aiter:flash_attn_func",
    ("aiter", "varlen"): "bandattn.compat.aiter:flash_attn_varlen_func",
    ("aiter", "unified"): "bandattn.compat.aiter:unified_attention",
    ("gpt-oss", "plain"): "bandattn.compat.gpt_oss:attention",
    ("sdpa", "plain"): "bandattn.compat.sdpa:scaled_dot_product_attention",
}


class WrongAttentionWarning(UserWarning):
    pass


class _Captured(Exception):
    pass


class _CaptureCall(TorchDispatchMode):
    """Stops a front end at its call of `attention`, and so learns what its arguments mean."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.bandattn.attention.default:
            raise _Captured(dict(zip(NAMES, args, strict=False)))
        return func(*args, **(kwargs or {}))


def _on_host(x: Any, copy: bool = False) -> Any:
    return x.detach().to("cpu", copy=copy) if isinstance(x, Tensor) else x


def _bucket(argument: Any) -> object:
    """Sizes and integers fall into the same bucket if they have the same bit length."""
    if isinstance(argument, Tensor):
        return tuple(n.bit_length() for n in argument.shape)
    return argument.bit_length() if isinstance(argument, int) else repr(argument)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]  # runs while tracing
def _warn_of_compiling() -> None:
    """A check would break the graph, and so change the program."""
    warnings.warn("watch does not check compiled calls: set TORCHDYNAMO_DISABLE=1", stacklevel=1)


class Watched:
    """The function, with its counts of `calls` and of those `checked`, and its `faults`: for each,
    the explanation and the dump."""

    def __init__(
        self,
        function: Callable[..., Any],
        convention: str,
        expect: Options,
        every: int,
        folder: Path,
    ) -> None:
        update_wrapper(self, function)
        style = style_of(function, convention)
        if (convention, style) not in _FRONT_ENDS:
            raise UsageError(f"watch does not take {convention} functions of this kind")
        self._function, self._front_end = function, resolve_name(_FRONT_ENDS[convention, style])
        self._heads_first, self._expect, self._every, self._folder = (
            convention == "sdpa",
            expect,
            every,
            folder,
        )
        self._writes_cache = style == "kvcache"
        self._buckets_checked: set[object] = set()
        self._reasons_not_checked: set[str] = set()
        self.calls = self.checked = 0
        self.faults: list[tuple[Explanation, Path]] = []

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        result = self._function(*arguments, **keywords)
        if torch.compiler.is_compiling():
            _warn_of_compiling()
            return result
        given = [*arguments, *keywords.values()]
        # A bug may affect only decode or prefill, only long caches, or only some layers. So the
        # first call in each bucket of sizes and arguments is always checked.
        bucket = tuple(map(_bucket, given))
        if self.calls % self._every == 0 or bucket not in self._buckets_checked:
            self._buckets_checked.add(bucket)
            if problem := self._problem_with(arguments, keywords, result):
                warnings.warn(problem, stacklevel=2)
        self.calls += 1
        return result

    def _problem_with(
        self, arguments: Any, keywords: dict[str, Any], result: Any
    ) -> Warning | None:
        """The model's call has succeeded, so no failure of the check may end the program. And the
        check takes nothing from the generator that the model's dropout draws on."""
        try:
            with torch.no_grad(), torch.random.fork_rng(devices=[]):
                return self._check(
                    arguments, keywords, result[0] if isinstance(result, tuple) else result
                )
        except Exception as error:
            if (reason := f"{type(error).__name__}: {error}") in self._reasons_not_checked:
                return None
            self._reasons_not_checked.add(reason)
            return UserWarning(f"watch could not finish its check of call {self.calls}. {reason}")

    def _check(self, arguments: Any, keywords: dict[str, Any], result: Tensor) -> Warning | None:
        on_host = partial(_on_host, copy=self._writes_cache)  # the replay appends to a copy
        try:
            with _CaptureCall():  # type: ignore[no-untyped-call]
                self._front_end(
                    *map(on_host, arguments), **{name: on_host(x) for name, x in keywords.items()}
                )
            return None  # a float64 call, which the front end ran on the reference
        except _Captured as stop:
            options = canonical_options(stop.args[0])
        q, k, v = (options.pop(name) for name in "qkv")
        if 1 in (k.itemsize, v.itemsize):
            raise TypeError(f"k is {k.dtype} and v is {v.dtype}: watch takes only floats")
        if "q_len" in options and not torch.as_tensor(options["q_len"]).any():
            raise ValueError("it is not one call of attention, or has no queries")
        if options.get("dropout"):
            return None  # the kernel's dropout mask cannot be reproduced
        options = {
            name: x
            for name, x in options.items()
            if name not in ("compute", "out_dtype", "dropout")
            and (isinstance(x, Tensor) or x != 0 or name in ("left", "right", "scale"))
        }
        options = overridden(options, {name: _on_host(x) for name, x in self._expect.items()})
        check(q, k, v, **options)
        out = _on_host(
            result.transpose(-3, -2) if self._heads_first and result.ndim > 2 else result
        ).reshape(*q.shape[:-1], -1)
        found = explain_tensors(q, k, v, out, options)
        self.checked += 1
        if found.verdict == "rounding" or any(
            found.kinds == known.kinds for known, _ in self.faults
        ):
            return None
        path = self._folder / f"call-{self.calls}-{uuid4().hex[:8]}.safetensors"
        self.faults.append((found, path))
        try:
            save(path, [q, k, v, out], options)
        except OSError as error:
            return WrongAttentionWarning(f"{found} The call could not be saved: {error}")
        return WrongAttentionWarning(f"{found} The call is in {path}.")


def watch(
    function: Callable[..., Any],
    convention: str,
    *,
    expect: Options | None = None,
    every: int = 100,
    folder: str | Path = "bandattn-dumps",
) -> Watched:
    """Wrap a function that a model calls. A wrong result warns, and is saved for `explain`.

    Args:
        function: It still gives every result.
        convention: As for `check`, but not "onnx" or "ggml".
        expect: Options of `attention` that say what the model should do. They replace what a call
            itself asks for, which finds the caller's mistakes too.
        every: One call in so many is checked, and the first of each size and set of arguments.
        folder: Where the first call with each kind of fault is saved.
    """
    if every < 1:
        raise UsageError(f"every is {every}: it must be at least 1")
    return Watched(function, convention, expect or {}, every, Path(folder))
