"""The function under test, behind one interface: a `Case` and dense tensors, in any convention."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from ..._types import DType
from .._analysis.weights import Attend
from .._cases.case import Case, UsageError
from .._cases.expected import Expected
from .._cases.layouts import laid_out
from .adapters import adapter_for
from .arguments import keywords_for, with_tensors
from .signature import Parameters, forms_of, in_own_spelling, parameters_of, style_of
from .to_convention import Keywords

DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16}


class Refused(Exception):
    """The kernel raised an exception, which is no fault."""


class Misbehaved(Exception):
    """The kernel broke a rule that needs no arithmetic. The arguments are the kind of fault and the
    end of a sentence."""


def first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')}"[:200]


def _as_array(x: Any) -> Any:
    return x.numpy(force=True) if isinstance(x, Tensor) else x


def _same_bits(a: Tensor, b: Tensor) -> bool:
    integers = torch.int32 if a.itemsize == 4 else torch.int16
    return torch.equal(a.detach().view(integers), b.detach().view(integers))


@dataclass
class Kernel:
    function: Callable[..., Any]
    convention: str
    style: str
    dtype: torch.dtype = torch.float32
    device: str = "cpu"

    @cached_property
    def _parameters(self) -> Parameters:
        return parameters_of(self.function)

    @property
    def result_type(self) -> str:
        """gpt-oss's function gives bf16, whatever it is given."""
        own = next(name for name in DTYPES if DTYPES[name] == self.dtype)
        return "bf16" if self.convention == "gpt-oss" else own

    def keywords(self, case: Case) -> Keywords | None:
        """The function's keywords for the case, or None if it cannot express the case."""
        return keywords_for(self.convention, self.style, case)

    def bound_to(self, expected: Expected) -> Attend:
        """The case as a function that takes and gives (B, S, H, D) in f32 on the CPU."""
        case, adapter = expected.case, adapter_for(self.convention, self.style)
        keywords = self.keywords(case)
        assert keywords is not None
        named = with_tensors(self.convention, keywords, expected, self.dtype, self.device)

        def attend(*tensors: Tensor) -> Tensor:
            q, k, v = (x.to(self.device, self.dtype) for x in tensors)
            return adapter(partial(self._run, case), case, q, k, v, dict(named)).float().cpu()

        return attend

    def _shape_of_result(self, q: Tensor) -> tuple[int, ...]:
        if self.convention == "ggml":
            return tuple(q.transpose(1, 2).shape)
        return tuple(q.flatten(2).shape if self.convention == "gpt-oss" else q.shape)

    def _run(self, case: Case, *arguments: Any, **keywords: Any) -> Tensor:
        originals, rest = arguments[:3], arguments[3:]
        copies = [laid_out(x, case.layout, index) for index, x in enumerate(originals)]
        try:
            if self.convention == "onnx":
                arrays = {name: _as_array(x) for name, x in keywords.items()}
                result = self.function(*map(_as_array, copies), **arrays)
            else:
                result = self.function(
                    *copies, *rest, **in_own_spelling(self._parameters, keywords)
                )
            result = rest[0] if self.style == "unified" else result
            out = torch.as_tensor(result[0] if isinstance(result, (tuple, list)) else result)
        except Exception as error:
            raise Refused(first_line(error)) from error
        for name, original, copy in zip("qkv", originals, copies, strict=True):
            if not _same_bits(original, copy):
                raise Misbehaved("input overwritten", f"it writes to {name}")
        if out.shape != (shape := self._shape_of_result(copies[0])):
            raise Misbehaved("wrong shape", f"its output is {tuple(out.shape)}, and not {shape}")
        if out.requires_grad:  # dO has the case's layout too
            out.register_hook(lambda d_out: laid_out(d_out, case.layout, 3))
        return out


def dtypes_and_devices(dtype: DType | None, device: str | None) -> list[tuple[torch.dtype, str]]:
    """The types and devices to try a function with."""
    types = [x for name, x in DTYPES.items() if dtype in (None, x, name, str(x).partition(".")[2])]
    if not types:
        raise UsageError(f"the type is {dtype!r}: it must be one of {', '.join(DTYPES)}")
    devices = [device] if device else ["cuda"] * torch.cuda.is_available() + ["cpu"]
    return [(x, where) for where in devices for x in types]


def make_kernel(
    function: Callable[..., Any], convention: str, dtype: DType | None, device: str | None
) -> Kernel:
    """Wraps the function, with the first type and device that it accepts."""
    kernel, reasons = Kernel(function, convention, style_of(function, convention)), []
    cases = (Case(4, 4, band, forms_of(convention, kernel.style)[0]) for band in ({}, {"right": 0}))
    case = next(case for case in cases if kernel.keywords(case) is not None)
    for kernel.dtype, kernel.device in dtypes_and_devices(dtype, device):
        try:
            kernel.bound_to(Expected(case))(*case.random_inputs())
        except Misbehaved:
            pass  # the sweep reports it
        except Exception as error:  # the device may be missing, too
            reasons.append(str(error) if isinstance(error, Refused) else first_line(error))
            continue
        return kernel
    raise UsageError(f"as a {convention} function, it refuses even the simplest call: {reasons[0]}")
