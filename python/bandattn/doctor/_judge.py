"""From one observation to its symptom, and the kinds of fault that would explain it."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from .. import reference
from ._case import Case, Visible, error_of, rounding_of, visible_by_definition
from ._drawing import keys_in_words, side_by_side
from ._observe import DTYPES, Observation
from ._readings import Reading, readings
from ._reveal import Weights, seen_in


@dataclass
class Symptom:
    case: Case
    call: str
    kinds: list[str]
    sentence: str
    masks: str = ""
    unexplained: bool = False


def _worst_head(weights: Weights, expected: Visible) -> Visible:
    worst: Visible = max(seen_in(weights), key=lambda head: np.sum(head != expected))
    return worst


def _readings_that_see(case: Case, actual: Visible) -> Iterator[Reading]:
    for reading in readings(case.options, *case.random_inputs()[:2]):
        if (visible_by_definition(case.sq, case.sk, reading.options) == actual).all():
            yield reading


def _wrong_keys(case: Case, expected: Visible, actual: Visible, sees: str) -> tuple[str, str]:
    i = int(np.argwhere(expected != actual)[0, 0])
    who = "it" if case.sq == 1 else f"query {i}"
    left, right = case.options.get("left"), case.options.get("right")
    rule = f"a window of {left + 1}" if left is not None and right == 0 else "it"
    sentence = f"with {case} {who} {sees} {keys_in_words(actual[i])}; "
    sentence += f"{rule} should see {keys_in_words(expected[i])}"
    return sentence, side_by_side(expected, actual)


def _forward(case: Case, seen: Observation, expected: Visible) -> Symptom | None:
    assert seen.out is not None
    assert seen.weights is not None
    inputs, out = case.random_inputs(), torch.from_numpy(seen.out)
    wanted, rounding = reference(*inputs, **case.options), rounding_of(DTYPES[seen.dtype])
    actual, error = _worst_head(seen.weights, expected), error_of(out, wanted)
    if error <= rounding and (actual == expected).all():
        return None
    kinds = [
        reading.kind
        for reading in _readings_that_see(case, actual)
        if error_of(out.nan_to_num(), reading.output(*inputs)) <= rounding
    ]
    symptom, used = partial(Symptom, case, seen.call), torch.from_numpy(expected).any(1)
    same_keys = (actual == expected)[used.numpy()].all()
    if same_keys and error_of(out[:, used], wanted[:, used]) <= rounding:
        nan = bool(out[:, ~used].isnan().any())
        gives = "NaN" if nan else "something other than 0"
        sentence = (
            f"with {case} query {used.tolist().index(False)} should see no key, and gives {gives}"
        )
        kinds = [*([] if nan else kinds), "empty row is not 0"]
        return symptom(kinds, sentence, side_by_side(expected, actual))
    if (actual != expected).any():
        words = _wrong_keys(case, expected, actual, "sees")
        return symptom(kinds or ["wrong keys"], *words, unexplained=not kinds)
    sentence = f"with {case} it sees the right keys, but its output is off by {error:.0%}"
    return symptom(kinds or ["wrong values"], sentence, unexplained=not kinds)


def _leak(case: Case, seen: Observation) -> Symptom | None:
    sentence = f"with {case} NaN in the slots from {case.kv_len} on reaches the output"
    return Symptom(case, seen.call, ["unused slots leak"], sentence) if seen.leaks else None


def _backward(case: Case, seen: Observation, expected: Visible) -> Symptom | None:
    actual = expected if seen.backward is None else _worst_head(seen.backward, expected)
    if (actual == expected).all():
        return None
    kinds = [reading.kind for reading in _readings_that_see(case, actual)]
    named = [f"backward mask: {kind}" for kind in kinds or ["wrong keys"]]
    words = _wrong_keys(case, expected, actual, "sends its gradient to")
    return Symptom(case, seen.call, named, *words, unexplained=not kinds)


def judge(case: Case, seen: Observation) -> Symptom | None:
    """For a call that gave a result."""
    expected = visible_by_definition(case.sq, case.sk, case.options)
    return _forward(case, seen, expected) or _leak(case, seen) or _backward(case, seen, expected)
