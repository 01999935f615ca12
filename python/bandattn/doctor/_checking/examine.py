"""Runs all checks of one case on a kernel."""

from dataclasses import dataclass

import torch

from .._cases.case import Case
from .._conventions.arguments import gets_dense_mask
from .._conventions.kernel import Kernel, Misbehaved, Refused
from .._conventions.to_convention import as_text
from .backward import check_gradients
from .forward import check_output, check_unused_slots
from .trial import Symptom, Trial


@dataclass
class Outcome:
    case: Case
    call: str
    """The arguments, in the kernel's convention."""
    dtype: str = ""
    refusal: str = ""
    died: bool = False
    symptom: Symptom | None = None
    """The first that was found."""
    gradients_checked: bool = False
    backward_refusal: str = ""


def _trains(case: Case) -> bool:
    """Nobody trains on pages or on long decode, and some inputs' gradients overflow or are NaN."""
    is_cache = case.form == "paged" or (case.sq < 8 and case.sk > 256)
    return not is_cache and case.inputs not in ("large values", "a NaN query")


def _run_checks(trial: Trial, outcome: Outcome) -> None:
    outcome.symptom = check_output(trial) or check_unused_slots(trial)
    if not outcome.symptom and _trains(trial.case):
        try:
            outcome.symptom, outcome.gradients_checked = check_gradients(trial), True
        except Refused as refusal:
            outcome.backward_refusal = str(refusal)


@torch.no_grad()
def examine(kernel: Kernel, case: Case) -> Outcome | None:
    """None if the kernel's convention cannot express the case."""
    if (keywords := kernel.keywords(case)) is None:
        return None
    parts = [as_text(keywords)]
    if gets_dense_mask(kernel.convention, case):
        parts.append(f"a mask for {as_text(case.options) or 'all keys'}")
    outcome = Outcome(case, ", ".join(filter(None, parts)), kernel.result_type)
    try:
        _run_checks(Trial(kernel, case), outcome)
    except Refused as refusal:
        outcome.refusal = str(refusal)
    except Misbehaved as fault:
        outcome.symptom = Symptom([fault.args[0]], fault.args[1], explained=True)
    return outcome
