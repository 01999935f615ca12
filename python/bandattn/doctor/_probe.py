"""Recovering a function's behaviour from its outputs alone."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._types import DType
from ._analysis.drawing import keys_in_words
from ._analysis.fit import fit
from ._analysis.weights import Attend, forward_weights, visible_in
from ._cases.case import Case, Options, UsageError, Visible
from ._conventions.kernel import dtypes_and_devices, first_line
from ._conventions.to_convention import as_text, to_convention


@dataclass(eq=False)
class Behaviour:
    """None means that the call has no such thing, or cannot show it."""

    visible: Visible
    band: Options | None
    """The options of `attention` that give `visible`."""
    scale: float | None
    softcap: float | None
    softcap_order: str | None
    sinks: list[float] | None
    kv_head_of: list[int] | None
    empty_rows: str | None
    lse_base: str | None
    leaks: bool | None
    """Whether NaN in the keys that no query sees reaches the output."""

    def __str__(self) -> str:
        facts = {
            name: x
            for name, x in vars(self).items()
            if x is not None and name not in ("visible", "band")
        }
        band = "no band fits" if self.band is None else as_text(self.band) or "no mask"
        lines = [f"the last query sees {keys_in_words(self.visible[-1])}: {band}"]
        return "\n".join(
            lines
            + [
                f"{name}: {x:.4g}" if isinstance(x, float) else f"{name}: {x}"
                for name, x in facts.items()
            ]
        )


def _score_differences(
    attend: Attend, case: Case, row: int, keys: Any, noise: float
) -> list[tuple[float, float]]:
    """Pairs of x and score(x) - score(x / 2), for dot products x that double. The difference is the
    log of the ratio of two keys' attention weights."""

    def difference(x: float) -> float:
        q, k, v = (0 * t for t in case.random_inputs())
        q[..., 0], k[0, keys[0], :, 0], k[0, keys[1], :, 0] = x, 1, 0.5
        v[0, keys[0], :, 0] = v[0, keys[1], :, 1] = 1
        out = attend(q, k, v)[0, row, 0]
        return float((out[0] / out[1]).log())

    bias, differences = difference(0), []
    for x in (2.0**n for n in range(-6, 15)):
        delta = difference(x) - bias
        if not abs(delta) < 9:  # beyond that, the smaller weight would underflow in f16
            break
        differences.append((x, delta))
    return differences if any(abs(delta) > 20 * noise for _, delta in differences) else []


def _scale_and_cap(
    differences: list[tuple[float, float]], noise: float
) -> tuple[float, float | None]:
    """A least-squares fit of cap * tanh(scale * x / cap), by a grid search that zooms in."""
    if not differences:
        return 0, None
    x, delta = np.array(differences).T
    linear = 2 * (x @ delta) / (x @ x)
    if np.abs(linear * x / 2 - delta).max() < 8 * noise * (1 + np.abs(delta).max()):
        return float(linear), None
    sign, centre = np.sign(delta[np.abs(delta).argmax()]), np.log([0.1, 10.0])
    for radius in 7 * 0.25 ** np.arange(7):
        scales, caps = np.meshgrid(*(np.exp(c + np.linspace(-radius, radius, 61)) for c in centre))
        z = (scales / caps)[..., None] * x
        residual = np.square(sign * caps[..., None] * (np.tanh(z) - np.tanh(z / 2)) - delta).sum(-1)
        centre = np.log([scales.flat[residual.argmin()], caps.flat[residual.argmin()]])
    return float(sign * np.exp(centre[0])), float(np.exp(centre[1]))


def _softcap_order(scale: float | None, cap: float | None, given: float | None) -> str | None:
    if not (scale and given):
        return None
    if cap is None:
        return "ignored"
    orders = {"after the scale": given, "before the scale": given * abs(scale)}
    return next(
        (name for name, x in orders.items() if math.isclose(cap, x, rel_tol=0.1)), "neither"
    )


def _lse_base(lse: Tensor | None, heads: int, row: int, log_z: float) -> str | None:
    if lse is None or not log_z:
        return None
    ratio = float(lse.reshape(heads, -1)[0, row]) / log_z
    return next(
        (name for name, x in (("e", 1), ("2", 1 / math.log(2))) if abs(ratio - x) < 0.03), "neither"
    )


def _wrap_function(
    function: Callable[..., Any], case: Case, dtype: DType | None, device: str | None
) -> tuple[Callable[..., tuple[Tensor, Tensor | None]], float]:
    """A wrapper that takes and returns host tensors, and the size of its rounding errors."""
    reasons = []
    for choice in dtypes_and_devices(dtype, device):

        def call(*tensors: Tensor, choice: Any = choice) -> tuple[Tensor, Tensor | None]:
            result = function(*(x.to(choice[1], choice[0]) for x in tensors))
            out, lse = result if isinstance(result, tuple) else (result, None)
            return torch.as_tensor(out).cpu(), None if lse is None else torch.as_tensor(lse).cpu()

        try:
            out, _ = call(*case.random_inputs())
        except Exception as error:
            reasons.append(first_line(error))
            continue
        if out.shape != (1, case.sq, case.heads, case.dim):
            raise UsageError(
                f"the output has shape {tuple(out.shape)}: it must be q's, (1, Sq, H, D)"
            )
        return call, max(torch.finfo(choice[0]).eps, torch.finfo(out.dtype).eps, 1e-4)
    raise UsageError(f"the function refuses (1, S, H, D) tensors q, k and v: {reasons[0]}")


@torch.no_grad()
def probe(
    function: Callable[..., Any],
    sq: int,
    sk: int,
    *,
    heads: int = 4,
    kv_heads: int = 2,
    dim: int = 64,
    softcap: float | None = None,
    dtype: DType | None = None,
    device: str | None = None,
) -> Behaviour:
    """Find out what `function(q, k, v)` computes on (1, S, H, D) tensors.

    It returns the output, or that and the LSE. Give `softcap`, the cap that it was given, to learn
    whether it applies that before or after the scale. `dtype` and `device` are as for `check`.
    """
    if min(sq, sk, heads, kv_heads) < 1 or dim < 2:
        raise UsageError("a probe needs at least one query, key and head, and two channels")
    case = Case(sq, sk, heads=heads, kv_heads=kv_heads, dim=dim)
    call, noise = _wrap_function(function, case, dtype, device)

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return call(q, k, v)[0].float()

    q, k, v = case.random_inputs()
    visible = visible_in(forward_weights(attend, q, k))[0, 0]
    band, counts = fit(visible), visible.sum(1)
    found = Behaviour(visible, band and to_convention("bandattn", band, sq, sk), *[None] * 8)
    ones, lse = call(0 * q, k, torch.ones_like(v))
    if counts.max() > 1:
        row = int(counts.argmax())
        two_keys = np.flatnonzero(visible[row])[-2:]
        differences = _score_differences(attend, case, row, two_keys, noise)
        found.scale, found.softcap = _scale_and_cap(differences, noise)
        found.softcap_order = _softcap_order(found.scale, found.softcap, softcap)
    if counts.any():
        row = int(np.where(counts, counts, sk + 1).argmin())  # a sink shows most beside few keys
        exp_sink = counts[row] * (1 / ones[0, row, :, 0].double() - 1)
        if (exp_sink > 2 * noise * counts[row]).any():
            found.sinks = [round(x, 2) for x in exp_sink.clamp(min=0).log().tolist()]
        numbers = attend(0 * q, k, torch.ones_like(v) + torch.arange(kv_heads)[:, None])
        found.kv_head_of = (numbers / ones - 1)[0, row, :, 0].round().int().tolist()
        z = counts.max() + (float(exp_sink[0]) if found.sinks else 0)
        found.lse_base = _lse_base(lse, heads, int(counts.argmax()), math.log(z))
    if not counts.all():
        found.empty_rows = "NaN" if ones[0, counts == 0].isnan().any() else "0"
    if (unused := ~visible.any(0)).any():
        k[:, unused] = v[:, unused] = torch.nan
        found.leaks = bool(attend(q, k, v)[0, counts > 0].isnan().any())
    return found
