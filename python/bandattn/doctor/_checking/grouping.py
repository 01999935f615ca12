"""Groups the symptoms of many calls into one finding for each fault."""

from collections import Counter
from collections.abc import Callable, Iterator

from .._analysis.where import shared_pattern
from .._cases.case import Case
from .coverage import in_common
from .examine import Outcome
from .findings import Finding
from .trial import Symptom

Failure = tuple[Outcome, Symptom]


def _likeliest_kind(symptoms: list[Symptom]) -> tuple[str, bool]:
    """The kind to report next, and whether it is a known mistake.

    One call often fits several mistakes, so the one that explains most calls is named first. A
    mistake that explains one call, where none explains the others, is taken for chance.
    """
    known = Counter(kind for x in symptoms if x.explained for kind in dict.fromkeys(x.kinds))
    others = Counter(kind for x in symptoms if not x.explained for kind in x.kinds)
    is_known = not others or max(known.values(), default=0) > 1
    return (known if is_known else others).most_common(1)[0][0], is_known


def _causes(failed: list[Case], shared: set[str]) -> set[str]:
    causes = shared & failed[0].stresses
    if "strided inputs" in causes:  # all cases of a layout are batches
        causes.discard("a batch")
    if f"{failed[0].layout} inputs" in causes:
        causes.discard("strided inputs")
    return causes


def _finding(
    kind: str,
    is_known: bool,
    failures: list[Failure],
    accepted: list[Case],
    reproduction: Callable[[Case], str],
) -> Finding:
    (first, symptom), cases = failures[0], [outcome.case for outcome, _ in failures]
    shared = in_common(cases, accepted)
    # A known mistake names its own cause, and would fit a tile pattern only by chance.
    is_known = is_known and "tile" not in kind
    causes = set() if is_known or first.died else _causes(cases, shared)
    named = sorted(causes)
    had_more_queries = any(x.sq > 1 and causes <= x.stresses for x in accepted)
    if len(cases) > 1 and all(x.sq == 1 for x in cases) and had_more_queries:
        named.insert(0, "a single query")
    return Finding(
        f"{kind} with {' and '.join(named)}" if named else kind,
        f"with {first.case} {symptom.sentence}",
        first.case,
        first.call,
        len(failures),
        symptom.masks,
        reproduction(first.case),
        symptom.where,
        "" if is_known else shared_pattern([x.patterns for _, x in failures]),
        sorted(shared) if len(failures) > 1 else [],
    )


def findings(
    outcomes: list[Outcome], accepted: list[Case], reproduction: Callable[[Case], str]
) -> Iterator[Finding]:
    failures = [(outcome, outcome.symptom) for outcome in outcomes if outcome.symptom]
    while failures:
        kind, is_known = _likeliest_kind([symptom for _, symptom in failures])
        own = [(x, y) for x, y in failures if kind in (*y.kinds, y.otherwise)]
        failures = [(x, y) for x, y in failures if kind not in (*y.kinds, y.otherwise)]
        yield _finding(kind, is_known, own, accepted, reproduction)
