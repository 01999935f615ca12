"""Finds out what an attention kernel really computes. It needs the `doctor` extra."""

from ._cases.case import Case, UsageError
from ._checking.check import assert_right, check
from ._checking.findings import Finding, Report
from ._explain import Explanation, explain
from ._probe import Behaviour, probe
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
