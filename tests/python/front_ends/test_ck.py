"""Composable Kernel's mask strings against its own (y, x) form: row i sees i - y < j < i + x."""

import itertools

import pytest

import bandattn
from bandattn.compat import ck

FAR = 99


def rows(text, sq, sk):
    ranges = bandattn.key_ranges(sq, sk, **ck.mask(text))
    return [ranges.positions(i) for i in range(sq)]


def generic(y, x, sq, sk):
    return [[j for j in range(sk) if i - y < j < i + x] for i in range(sq)]


@pytest.mark.parametrize(("sq", "sk"), [(1, 9), (4, 9), (9, 4)])
@pytest.mark.parametrize("corner", "tb")
def test_bounds(sq, sk, corner):
    shift = 0 if corner == "t" else sk - sq
    strings = {
        corner: (FAR, 0),
        {"t": "1", "b": "2"}[corner]: (FAR, 0),
        "0": (FAR, FAR),
        f"{corner}:2,1": (2, 1),
        f" {corner}: -1, 2\n": (FAR, 2),
        f"{corner}:1,-1": (1, FAR),
        f"x{corner}:4": (2, 1),
        f"x{corner}:5": (2, 2),
        f"x{corner}:-1": (FAR, 0),
    }
    for text, (left, right) in strings.items():
        assert rows(text, sq, sk) == generic(1 + left - shift, 1 + right + shift, sq, sk), text


def test_the_generic_form_with_any_signs():
    for y, x in itertools.product(range(-3, 6), repeat=2):
        assert rows(f"g:{y},{x}", 6, 7) == generic(y, x, 6, 7)


def test_decode_and_sink_tokens():
    assert rows("b:128,0", 1, 256) == [[*range(127, 256)]]
    assert rows("t:128,0", 1, 256) == [[0]]
    assert rows("b:1,0,2", 1, 9) == [[0, 1, 7, 8]]


@pytest.mark.parametrize("text", ["", "3", "b:", "b:1", "b:1,2,3,4", "xt:1,2", "g:1,x", "c:1,0"])
def test_other_strings_are_refused(text):
    with pytest.raises(ValueError, match="is not a mask string"):
        ck.mask(text)
