"""Checks a kernel's output on one case, and finds the known mistakes that would explain it."""

from dataclasses import replace

import torch
from torch import Tensor

from .._analysis.drawing import side_by_side
from .._analysis.errors import finite_rows, row_errors
from .._analysis.weights import faint, forward_weights
from .._cases.case import Visible
from .._cases.inputs import telescoping_values
from .._conventions.arguments import gets_dense_mask
from .trial import Symptom, Trial, first_of

# A missing or repeated key is an error of 1 in the checks with Q = 0.
_TOLERANCE_WITHOUT_SCORES = 0.25


def _every_key_counts_once(trial: Trial) -> bool:
    """One call in place of the many that reading a long mask takes."""
    v = telescoping_values(trial.v.shape, trial.case.generator())
    wanted = trial.expected.output(trial.expected.weights_without_scores, v)
    found = trial.attend(torch.zeros_like(trial.q), trial.k, v)
    return bool(row_errors(found, wanted, torch.tensor(1e-6)).max() < _TOLERANCE_WITHOUT_SCORES)


def _empty_rows(
    trial: Trial, kinds: list[str], out: Tensor, wrong: Tensor, seen: Visible
) -> Symptom:
    nan = bool(out.isnan().any(-1)[wrong].any())
    b, i, h = first_of(wrong.numpy())
    gives = "NaN" if nan else "something other than 0"
    sentence = f"{trial.who(b, i)} should see no key, and gives {gives}"
    symptom = trial.located([*([] if nan else kinds), "empty row is not 0"], sentence, wrong)
    masks = "" if nan else side_by_side(trial.expected.visible[b, 0], seen[b, h])
    return replace(symptom, masks=masks, explained=True)


def _wrong_weights(trial: Trial, weights: Tensor) -> Symptom | None:
    wanted = trial.expected.weights_without_scores
    wrong = ((weights - wanted).abs() > _TOLERANCE_WITHOUT_SCORES * wanted).numpy()
    if not (wrong := wrong & trial.expected.visible & ~faint(wanted)).any():
        return None
    b, h, i, j = first_of(wrong)
    ratio = float(weights[b, h, i, j] / wanted[b, h, i, j])
    sentence = f"and Q = 0, {trial.who(b, i)} gives key {j} {ratio:.2g} times its weight"
    return trial.located_pairs(["wrong weights"], sentence, wrong)


def check_output(trial: Trial) -> Symptom | None:
    case, expected, inputs = trial.case, trial.expected, (trial.q, trial.k, trial.v)
    out, wanted, size = trial.attend(*inputs), trial.wanted, trial.size_by_query
    errors = row_errors(out, wanted, size)
    wrong, finite = errors > trial.tolerance, finite_rows(wanted)
    used = torch.from_numpy(expected.visible.any(3)).mT.expand_as(wrong)
    if wrong.any():
        if symptom := trial.not_finite("the output", out, used & finite):
            return symptom
        if (wrong & ~finite).any():
            symptom = trial.located(["NaN swallowed"], "a NaN query gives numbers", wrong & ~finite)
            return replace(symptom, explained=True)
    elif case.inputs != "normal" or (case.is_long and _every_key_counts_once(trial)):
        return None

    weights = forward_weights(trial.attend, trial.q, trial.k)
    if symptom := trial.not_finite("the output", weights.transpose(1, 2), used):
        return replace(symptom, sentence=f"and Q = 0, {symptom.sentence}")
    seen = trial.keys_seen(weights)
    wrong_mask = torch.from_numpy((seen != expected.visible).any(3)).mT
    if not (wrong | wrong_mask).any():
        return _wrong_weights(trial, weights)
    # A mistake that leaves a row without keys may make it NaN, which is reported by itself.
    numbers = out.where(used[..., None], out.nan_to_num())
    kinds = [
        variant.kind
        for variant in trial.variants_with_mask(seen)
        if row_errors(numbers, variant.output(*inputs), size).max() <= trial.tolerance
    ]
    if not ((wrong | wrong_mask) & used).any():
        return _empty_rows(trial, kinds, out, wrong | wrong_mask, seen)
    if wrong_mask.any():
        symptom = trial.wrong_keys(["wrong keys"], seen, "sees")
    elif kinds or not (symptom := _wrong_weights(trial, weights)):
        sentence = f"it sees the right keys, but its output is off by {errors[used].max():.1%}"
        symptom = trial.located(["wrong values"], sentence, wrong)
    if not kinds:
        return symptom
    return replace(symptom, kinds=kinds, explained=True, otherwise=symptom.kinds[0])


def check_unused_slots(trial: Trial) -> Symptom | None:
    case = trial.case
    # A mask, and ONNX's own definition, multiply what they hide by 0, so there NaN may leak.
    may_leak = trial.convention == "onnx" or gets_dense_mask(trial.convention, case)
    if may_leak or "kv_len" not in case.options or case.form == "packed" or case.inputs != "normal":
        return None
    unused = (torch.arange(case.sk) >= torch.tensor(case.kv_lens)[:, None])[..., None, None]
    k, v = (x.masked_fill(unused, torch.nan) for x in (trial.k, trial.v))
    if not (wrong := trial.attend(trial.q, k, v).isnan().any(-1)).any():
        return None
    length = case.kv_lens[first_of(wrong.numpy())[0]]
    sentence = f"NaN in the slots from {length} on reaches the output"
    return replace(trial.located(["unused slots leak"], sentence, wrong), explained=True)
