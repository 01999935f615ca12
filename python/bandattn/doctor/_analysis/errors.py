"""How an error is measured, and how much of it counts as rounding."""

import torch
from torch import Tensor


def tolerance_for(dtype: torch.dtype) -> float:
    """The largest error that rounding explains. Kernels may multiply f32 in TF32 or f16."""
    return 6 * max(torch.finfo(dtype).eps, torch.finfo(torch.float16).eps)


def rms(x: Tensor) -> Tensor:
    """The root mean square over channels."""
    return x.square().mean(-1).sqrt()


def finite_rows(x: Tensor) -> Tensor:
    """A sum is finite only if its terms are, and is quicker to test."""
    return x.sum(-1).isfinite()


def row_errors(found: Tensor, wanted: Tensor, size: Tensor) -> Tensor:
    """The RMS error of each token and head, relative to that row or to `size` if that is larger.

    A row whose terms cancel is small, but its rounding errors are those of the terms, whose size
    `size` gives. A row that should not be finite has an error of 0 or infinity.
    """
    errors = rms(found - wanted) / torch.maximum(rms(wanted), size)
    both_lost = ~(finite_rows(found) | finite_rows(wanted))
    return errors.nan_to_num(torch.inf, torch.inf).masked_fill(both_lost, 0)


def errors_against_whole(found: Tensor, wanted: Tensor) -> Tensor:
    """The RMS error of each token and head, relative to the RMS of the whole output."""
    finite = wanted.isfinite()
    size = wanted.double().where(finite, 0).square().mean().sqrt().clamp(min=1e-6)
    difference = (found.double() - wanted).where(finite | found.isfinite(), 0)
    return (rms(difference) / size).nan_to_num(torch.inf, torch.inf)


def relative_error(found: Tensor, wanted: Tensor) -> float:
    """The worst token's RMS error, divided by the RMS of the whole output."""
    return float(rms(errors_against_whole(found, wanted)).max()) if wanted.numel() else 0
