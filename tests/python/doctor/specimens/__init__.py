"""Kernels on which the doctor is measured: broken ones that it must find, and right ones that it
must not accuse. `make doctor-score` runs the whole sweep on each."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Specimen:
    function: Callable
    convention: str = "flash-attn"
    dtype: str = "f32"
    finding: str | None = None
    """The kind of the first finding, where a test holds the doctor to it."""
