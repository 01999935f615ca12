"""`check`: runs a kernel on every case of the sweep, and groups its failures into findings."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

from ..._types import DType
from .._cases.case import Case
from .._cases.sweep import sweep
from .._conventions.kernel import make_kernel
from .coverage import not_examined, unsupported
from .examine import Outcome, examine
from .findings import Report
from .grouping import findings
from .isolation import Isolated

Target = str | Callable[..., Any]
_MAX_CRASHES = 3  # or hangs; each costs a new process, and perhaps a timeout
_MAX_LONG_FAILURES = 5  # to read the mask of each takes up to a hundred more calls


def _reproduction(target: Target, report: Report, case: Case) -> str:
    name = repr(target) if isinstance(target, str) else getattr(target, "__name__", "function")
    dtype = f", dtype={report.dtype!r}" * bool(report.dtype)
    return (
        f"from bandattn.doctor import Case, check\ncase = {case!r}\n"
        f"print(check({name}, {report.convention!r}, cases=[case]{dtype}))"
    )


def _outcomes(
    run: Callable[[Case], Outcome | None], cases: Iterable[Case]
) -> tuple[list[Outcome], bool]:
    """The outcome of each case, and whether long ones were skipped."""
    outcomes, skipped, crashes, long_failures = [], False, 0, 0
    for case in cases:
        if case.is_long and long_failures == _MAX_LONG_FAILURES:
            skipped = True
        elif outcome := run(case):
            outcomes.append(outcome)
            long_failures += case.is_long and outcome.symptom is not None
            if (crashes := crashes + outcome.died) == _MAX_CRASHES:
                break
    return outcomes, skipped


def check(
    target: Target,
    convention: str,
    *,
    dtype: DType | None = None,
    device: str | None = None,
    cases: Iterable[Case] | None = None,
    timeout: float = 60,
) -> Report:
    """Compare a kernel with what its convention says that it computes.

    Args:
        target: "module:function", which runs in another process and so may crash or hang; or the
            function itself, which runs in this one.
        convention: "flash-attn", "aiter", "gpt-oss", "sdpa", "onnx", "ggml" or "bandattn".
        dtype: A float type or its name. The default is the first that the kernel takes.
        device: The default is the first of "cuda" and "cpu" that it takes.
        cases: In place of the whole sweep.
        timeout: The seconds after which a case counts as a hang.

    Raises:
        UsageError: The target cannot be loaded, or does not follow the convention at all.
    """
    with ExitStack() as stack:
        run: Callable[[Case], Outcome | None]
        if isinstance(target, str):
            run = Isolated(target, convention, dtype, device, timeout)
            stack.callback(run.close)
        else:
            run = partial(examine, make_kernel(target, convention, dtype, device))
        outcomes, skipped = _outcomes(run, sweep(convention) if cases is None else cases)
    refused = [x for x in outcomes if x.refusal]
    answered = [x for x in outcomes if not (x.refusal or x.died)]
    accepted = [x.case for x in answered]
    report = Report(
        convention,
        dtype=answered[0].dtype if answered else "",
        calls=len(outcomes) - len(refused),
        backward_calls=sum(x.gradients_checked for x in answered),
        unsupported=unsupported(refused, accepted),
        complete=sum(x.died for x in outcomes) < _MAX_CRASHES,
        not_examined=list(not_examined(convention, answered, len(refused), skipped)),
    )
    report.findings = list(findings(outcomes, accepted, partial(_reproduction, target, report)))
    return report


def assert_right(target: Target, convention: str, **settings: Any) -> None:
    """`check` as one line of a test. It fails with the report."""
    __tracebackhide__ = True
    if not (report := check(target, convention, **settings)).clean:
        raise AssertionError(str(report))
