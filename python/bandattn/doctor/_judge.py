"""From one observation to its symptom, and the kinds of fault that would explain it."""

from dataclasses import dataclass

import numpy as np
import torch

from .. import reference
from ._case import Case, Visible, error_of, rounding_of, visible_by_definition
from ._drawing import keys_in_words, side_by_side
from ._observe import DTYPES, Observation
from ._readings import readings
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


def _wrong_keys(case: Case, expected: Visible, actual: Visible, sees: str) -> tuple[str, str]:
    i = int(np.argwhere(expected != actual)[0, 0])
    who = "it" if case.sq == 1 else f"query {i}"
    left, right = case.options.get("left"), case.options.get("right")
    rule = f"a window of {left + 1}" if left is not None and right == 0 else "it"
    sentence = f"with {case} {who} {sees} {keys_in_words(actual[i])}; "
    sentence += f"{rule} should see {keys_in_words(expected[i])}"
    return sentence, side_by_side(expected, actual)


def judge(case: Case, seen: Observation) -> Symptom | None:
    """For a call that gave a result."""
    assert seen.out is not None
    assert seen.weights is not None
    q, k, v = case.random_inputs()
    out, rounding = torch.from_numpy(seen.out), rounding_of(DTYPES[seen.dtype])
    expected = visible_by_definition(case.sq, case.sk, case.options)
    actual, empty = _worst_head(seen.weights, expected), torch.from_numpy(~expected.any(1))
    wanted = reference(q, k, v, **case.options)
    error = error_of(out, wanted)

    if error > rounding or (actual != expected).any():
        kinds = [
            reading.kind
            for reading in readings(case.options, q, k)
            if (visible_by_definition(case.sq, case.sk, reading.options) == actual).all()
            and error_of(out.nan_to_num(), reading.output(q, k, v)) <= rounding
        ]
        others_right = error_of(out[:, ~empty], wanted[:, ~empty]) <= rounding
        if others_right and (actual == expected)[~empty.numpy()].all():
            gives = "NaN" if out[:, empty].isnan().any() else "something other than 0"
            sentence = (
                f"with {case} query {np.argmax(empty.numpy())} should see no key, and gives {gives}"
            )
            return Symptom(
                case,
                seen.call,
                [*kinds * (gives != "NaN"), "empty row is not 0"],
                sentence,
                side_by_side(expected, actual),
            )
        if (actual != expected).any():
            return Symptom(
                case,
                seen.call,
                kinds or ["wrong keys"],
                *_wrong_keys(case, expected, actual, "sees"),
                not kinds,
            )
        sentence = f"with {case} it sees the right keys, but its output is off by {error:.0%}"
        return Symptom(case, seen.call, kinds or ["wrong values"], sentence, "", not kinds)

    if seen.leaks:
        sentence = (
            f"with {case} NaN in the slots from {case.options['kv_len']} on reaches the output"
        )
        return Symptom(case, seen.call, ["unused slots leak"], sentence)
    if (
        seen.backward is not None
        and ((actual := _worst_head(seen.backward, expected)) != expected).any()
    ):
        kinds = [
            f"backward mask: {reading.kind}"
            for reading in readings(case.options, q, k)
            if (visible_by_definition(case.sq, case.sk, reading.options) == actual).all()
        ]
        return Symptom(
            case,
            seen.call,
            kinds or ["backward mask: wrong keys"],
            *_wrong_keys(case, expected, actual, "sends its gradient to"),
            not kinds,
        )
    return None
