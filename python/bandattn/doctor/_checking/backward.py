"""Checks a kernel's dQ, dK and dV on one case."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from .._analysis.errors import row_errors
from .._analysis.weights import backward_weights
from .._cases.inputs import normal
from .._conventions.kernel import Misbehaved, Refused, first_line
from .trial import Symptom, Trial

_AXES = {"dQ": "row", "dK": "key", "dV": "key"}


def _gradients(out: Tensor, inputs: list[Tensor], d_out: Tensor) -> Sequence[Tensor]:
    """A gradient that the kernel leaves out is 0, as it is in training."""
    return torch.autograd.grad(out, inputs, d_out, materialize_grads=True)


def _wrong_mask(trial: Trial) -> Symptom | None:
    try:
        weights = backward_weights(trial.attend, trial.q, trial.k)
    except (Refused, RuntimeError):  # it has no gradient for V alone, so the values must tell
        return None
    seen = trial.keys_seen(weights)
    if (seen == trial.expected.visible).all() or not weights.isfinite().all() or not seen.any():
        return None
    kinds = [variant.kind for variant in trial.variants_with_mask(seen)]
    named = [f"backward mask: {kind}" for kind in kinds or ["wrong keys"]]
    return replace(trial.wrong_keys(named, seen, "sends its gradient to"), explained=bool(kinds))


def _how_wrong(found: Tensor, wanted: Tensor, size: Tensor, tolerance: float) -> str:
    factor = float((found * wanted).sum() / wanted.square().sum())
    if not found.any():
        return "is 0"
    if factor and row_errors(found / factor, wanted, size).max() <= tolerance:
        return f"is {factor:.3g} times what it should be"
    return f"is off by {row_errors(found, wanted, size).max():.1%}"


def check_gradients(trial: Trial) -> Symptom | None:
    """Raises `Refused` if the kernel has no backward pass for the case."""
    expected, d_out = trial.expected, normal(trial.q.shape, torch.Generator().manual_seed(1))
    with torch.enable_grad():
        q, k, v = inputs = [x.clone().requires_grad_() for x in (trial.q, trial.k, trial.v)]
        if not (out := trial.attend(q, k, v)).requires_grad:
            raise Refused("its output has no gradient")
        try:
            found = _gradients(out, inputs, d_out)
        except Exception as error:
            raise Refused(first_line(error)) from error
    wanted = _gradients(trial.wanted, trial.leaves, d_out)

    by_query, by_key = trial.size_by_query, trial.size_by_key
    if row_errors(out, trial.wanted, by_query).max() > trial.tolerance:
        raise Misbehaved("wrong output in training", "its output is wrong if q needs a gradient")
    for (name, axis), own in zip(_AXES.items(), found, strict=True):
        if symptom := trial.not_finite(name, own, torch.tensor(True), axis):
            return symptom

    # A term of dQ or dK is a weight, times a dot product of dO and V, times K or Q.
    term = abs(expected.scale) * trial.case.dim**0.5
    size_of_q, size_of_k = (x.square().mean().sqrt() for x in (trial.q, trial.k))
    sizes = by_query * term * size_of_k, by_key * term * size_of_q, by_key
    symptoms = []
    for (name, axis), *compared in zip(_AXES.items(), found, wanted, sizes, strict=True):
        own, right, size = compared
        if (wrong := row_errors(own, right, size) > trial.tolerance).any():
            sentence = f"{name} {_how_wrong(own, right, size, trial.tolerance)}"
            symptoms.append(trial.located([f"wrong {name}"], sentence, wrong, axis))
    # Among many queries, one that is missing from a key's gradient can pass for rounding.
    could_hide = trial.case.sq > 16 and not trial.case.stresses and trial.case.dim == 64
    kinds = [symptom.kinds[0] for symptom in symptoms]
    if ("wrong dV" in kinds or could_hide) and (symptom := _wrong_mask(trial)):
        return symptom
    if not symptoms:
        return None
    return replace(symptoms[0], kinds=kinds, sentence="; ".join(x.sentence for x in symptoms))
