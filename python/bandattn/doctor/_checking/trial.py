"""One case on one kernel: the tensors that its checks share, and the symptom that they report."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from .._analysis.drawing import keys_in_words, side_by_side
from .._analysis.errors import finite_rows, tolerance_for
from .._analysis.weights import faint, visible_in
from .._analysis.where import Patterns, patterns_of, where_in_words
from .._cases.case import Case, Visible, visible_in_batch
from .._cases.expected import Expected
from .._cases.variants import Variant, variants
from .._conventions.arguments import gets_dense_mask, options_as_given
from .._conventions.kernel import DTYPES, Kernel


@dataclass
class Symptom:
    kinds: list[str]
    """The kinds of fault that would explain it."""
    sentence: str
    """It continues "with 1 query and 4 keys"."""
    masks: str = ""
    explained: bool = False
    """Whether the kinds are known mistakes that reproduce the result."""
    otherwise: str = ""
    """Its kind if they do so by chance."""
    where: str = ""
    patterns: Patterns = field(default_factory=dict)


class Trial:
    def __init__(self, kernel: Kernel, case: Case) -> None:
        self.case, self.expected = case, Expected(case)
        self.convention, self.attend = kernel.convention, kernel.bound_to(self.expected)
        self.tolerance = tolerance_for(DTYPES[kernel.result_type])
        self.q, self.k, self.v = case.random_inputs()
        with torch.enable_grad():  # the backward check differentiates this same computation
            q, k, v = self.leaves = [x.detach().requires_grad_() for x in (self.q, self.k, self.v)]
            weights = self.expected.weights(q, k)
            self.wanted = self.expected.output(weights, v)
        self.size_by_query, self.size_by_key = self.expected.sizes(weights)

    def keys_seen(self, weights: Tensor) -> Visible:
        """The mask that `forward_weights` or `backward_weights` shows."""
        visible, found = self.expected.visible, visible_in(weights)
        if not (visible & ~found).any():
            return found
        excused = faint(self.expected.weights_without_scores)
        by_head = excused.reshape(*weights.shape[:2], -1, *weights.shape[2:]).all(2)
        seen: Visible = found | (visible & by_head)
        return seen

    def variants_with_mask(self, seen: Visible) -> Iterator[Variant]:
        case, options = self.case, options_as_given(self.convention, self.expected)
        for variant in variants(options, self.q, self.k):
            if (visible_in_batch(case.batch, case.sq, case.sk, variant.options) == seen).all():
                yield variant

    def located(self, kinds: list[str], sentence: str, wrong: Tensor, axis: str = "row") -> Symptom:
        """A symptom in the rows of a result. `wrong` is (B, Sq, H), or (B, Sk, Hk) for keys."""
        rows, lengths = wrong.numpy(), self.case.kv_lens if axis == "key" else self.case.q_lens
        b = first_of(rows)[0]
        where = where_in_words(rows, axis, "KV head" if axis == "key" else "head")
        patterns = patterns_of(axis, rows[b, : lengths[b]], 0)
        return Symptom(kinds, sentence, where=where, patterns=patterns)

    def located_pairs(self, kinds: list[str], sentence: str, wrong: Visible) -> Symptom:
        """A symptom in pairs of a query and a key. `wrong` is (B, H or Hk, Sq, Sk)."""
        symptom = self.located(kinds, sentence, torch.from_numpy(wrong.any(3)).mT)
        b = first_of(wrong)[0]
        symptom.patterns |= patterns_of("key", wrong[b, ..., : self.case.kv_lens[b]], 2)
        return symptom

    def who(self, b: int, i: int) -> str:
        query = "it" if self.case.sq == 1 else f"query {i}"
        if self.case.batch == 1:
            return query
        return f"sequence {b}" if self.case.sq == 1 else f"{query} of sequence {b}"

    def wrong_keys(self, kinds: list[str], seen: Visible, sees: str) -> Symptom:
        wrong = seen != self.expected.visible
        b, h, i, _ = first_of(wrong)
        expected, actual = np.broadcast_to(self.expected.visible, seen.shape)[b, h], seen[b, h]
        left, right = self.case.options.get("left"), self.case.options.get("right")
        is_window = left is not None and right == 0
        told = is_window and not gets_dense_mask(self.convention, self.case)
        sentence = f"{self.who(b, i)} {sees} {keys_in_words(actual[i])}; "
        sentence += f"a window of {(left or 0) + 1}" if told else "it"
        sentence += f" should see {keys_in_words(expected[i])}"
        symptom = self.located_pairs(kinds, sentence, wrong)
        symptom.masks = side_by_side(expected, actual)
        return symptom

    def not_finite(
        self, name: str, found: Tensor, rows: Tensor, axis: str = "row"
    ) -> Symptom | None:
        """A symptom if one of these rows holds NaN or infinity."""
        if finite_rows(found).all():
            return None
        for word, bad in (("NaN", found.isnan()), ("infinity", found.isinf())):
            if (wrong := bad.any(-1) & rows).any():
                return self.located([f"{word} in {name}"], f"{name} holds {word}", wrong, axis)
        return None


def first_of(wrong: Visible) -> list[int]:
    """The indices of the first True."""
    return [int(n) for n in np.unravel_index(wrong.argmax(), wrong.shape)]
