"""`append` against the quantisers that llama.cpp's cache is written with."""

import ctypes

import numpy as np
import pytest

import bandattn
from ggml.calls import TYPES
from ggml.drivers import BUILD


@pytest.mark.parametrize("name", ["q8_0", "q4_0", "q4_1", "q5_0", "q5_1", "iq4_nl"])
def test_append_writes_ggmls_bytes(name):
    rng = np.random.default_rng(0)
    any_size = rng.standard_normal((3000, 32)) * 2.0 ** rng.integers(-60, 13, (3000, 1))
    ties = rng.integers(-254, 255, (999, 32)) / 2
    ties[:, 7] = -127
    k = np.concatenate([any_size, ties, np.zeros((1, 32))]).astype(np.float32)[None, :, None]
    ours, theirs = np.zeros((2, *k.shape[:3], TYPES[name].itemsize), np.uint8)
    bandattn.append(ours, None, k, None, at=0, k_format=name)
    quantize = ctypes.CDLL(BUILD / "libggml-base.so")[f"quantize_row_{name}_ref"]
    quantize(k.ctypes, theirs.ctypes, ctypes.c_int64(k.size))
    if name == "iq4_nl":  # under a scale of 0, ggml leaves the codes of the block before
        theirs[abs(k).max(-1) < 1e-15, 2:] = 0
    np.testing.assert_array_equal(ours, theirs)
    assert not bandattn.dequantize(ours[:, -1:], format=name).any()
