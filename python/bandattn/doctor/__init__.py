"""Finds out what an attention kernel really computes. It needs the `doctor` extra."""

from typing import TYPE_CHECKING

from ._cases.case import Case, UsageError
from ._checking.check import assert_right, check
from ._checking.findings import Finding, Report
from ._explain import Explanation, explain
from ._probe import Behaviour, probe

if TYPE_CHECKING:
    from ._watch import Watched, WrongAttentionWarning, watch

__all__ = [
    "Behaviour",
    "Case",
    "Explanation",
    "Finding",
    "Report",
    "UsageError",
    "Watched",
    "WrongAttentionWarning",
    "assert_right",
    "check",
    "explain",
    "probe",
    "watch",
]


def __getattr__(name: str) -> object:
    """Only `watch` needs torch's compiler, whose import would delay every command."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from . import _watch

    return getattr(_watch, name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
