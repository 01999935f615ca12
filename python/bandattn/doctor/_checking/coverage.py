"""What the calls of a check had in common, what the kernel refused, and what was not examined."""

from collections.abc import Iterable, Iterator

import numpy as np

from .._analysis.errors import tolerance_for
from .._cases.case import Case, counted
from .._cases.sweep import sweep
from .._conventions.kernel import DTYPES
from .examine import Outcome

_NEVER_EXAMINED = (
    "the LSE, dropout, and the gradients of sinks, masks, pages and long decode",
    "quantised caches, appending to a cache, rotary embedding, and Dv other than D",
    "key ranges, lists of key blocks, and ring or trimmed caches",
    "offsets past 2^31, stray reads and writes, and races that seldom show",
)
_OPTIONS = {"left": "a window", "q_len": "unequal queries", "kv_len": "lengths"}


def features(case: Case) -> set[str]:
    named = _OPTIONS | {"right": "a right bound" if case.options.get("right") else "causal"}
    traits = {
        f"the {case.form} form": True,
        f"head size {case.dim}": True,
        f"pages of {case.page_size}": case.page_size is not None,
        "ALiBi slopes for each sequence": np.ndim(case.options.get("alibi_slopes", [])) > 1,
        "grouped heads": case.heads != case.kv_heads,
        "more queries than keys": case.sq > case.sk,
        "an offset": bool(case.options.get("q_offset")),
    }
    options = {named.get(name, name) for name in case.options.keys() - {"q_offset"}}
    return options | case.stresses | {name for name, holds in traits.items() if holds}


def _any_has(cases: Iterable[Case]) -> set[str]:
    return set().union(*map(features, cases))


def in_common(failed: list[Case], accepted: list[Case]) -> set[str]:
    """The features of every failed case, less those that most cases have anyway."""
    shared = set.intersection(*map(features, failed))
    every = [features(case) for case in accepted]
    return {name for name in shared if 4 * sum(name in own for own in every) < 3 * len(every)}


def unsupported(refused: list[Outcome], accepted: list[Case]) -> dict[str, str]:
    """Attributes each refusal to the features that no accepted case has, or else to its case."""
    known, blamed_features = _any_has(accepted), set[str]()
    blamed: dict[str, str] = {}
    for outcome in sorted(refused, key=lambda x: len(features(x.case) - known)):
        new, case = features(outcome.case) - known, outcome.case
        if not new & blamed_features and (new or outcome.refusal not in blamed.values()):
            blamed[" with ".join(sorted(new)) or f"{case} with {case.options}"] = outcome.refusal
            blamed_features |= new
    return blamed


def not_examined(
    convention: str, answered: list[Outcome], refused: int, skipped: bool
) -> Iterator[str]:
    cases = [outcome.case for outcome in answered]
    if not cases:
        yield "anything: the kernel answered no call"
        return
    if refused:
        yield f"the {counted(refused, 'call', 'calls')} that it refused"
    if skipped:
        yield "the remaining long calls, since several had failed"
    missing = _any_has(sweep()) - _any_has(cases)
    if "the paged form" in missing:
        missing = {name for name in missing if not name.startswith("pages of")}
    if convention == "ggml":  # its dense form is a mask
        missing.discard("the masked form")
    if missing:
        yield ", ".join(sorted(missing))
    if convention == "bandattn":
        yield "every case in every form: masks, packing and pages get a sample"
    without = [outcome for outcome in answered if outcome.backward_refusal]
    if not any(outcome.gradients_checked for outcome in answered):
        yield "gradients" + (f" ({without[0].backward_refusal})" if without else "")
    elif without:
        calls = counted(len(without), "call", "calls")
        yield f"the gradients of {calls} ({without[0].backward_refusal})"
    dtype = answered[0].dtype
    yield f"types other than {dtype}, and errors in values below {tolerance_for(DTYPES[dtype]):.1%}"
    queries, keys = max(case.sq for case in cases), max(case.sk for case in cases)
    dims = ", ".join(map(str, sorted({case.dim for case in cases})))
    yield f"more than {counted(queries, 'query', 'queries')} or {counted(keys, 'key', 'keys')}"
    yield f"head sizes other than {dims}"
    yield from _NEVER_EXAMINED
