"""Bad input raises with the argument and the rule, and `out` is untouched."""

import numpy as np
import pytest
import torch

import bandattn
from bandattn import _gpu
from definition import ramp

Q, K, V = ramp(2, 32, heads=2)
BR = {"align": "bottom_right"}

BAD_VALUES = [
    ({"q": Q[0, 0]}, "q has rank 2: it must have rank 4"),
    ({"q": Q[None]}, "q has rank 5"),
    ({"v": np.zeros((), np.float32)}, "v has rank 0"),
    ({"k": K[..., :8]}, r"k has shape \(1, 32, 1, 8\)"),
    ({"k": K.transpose(0, 2, 1, 3)}, "q has 2 heads and k has 32"),
    ({"kv_len": -1}, "kv_len is -1: it must be 0 to 32"),
    ({"kv_len": [33]}, r"kv_len\[0\] is 33"),
    ({"kv_len": [1, 2]}, r"kv_len has shape \(2\)"),
    ({"q_offset": 2**70}, "q_offset is 1180591620717411303424"),
    ({"key_range": [[[0, 1], [0]]]}, "key_range is a ragged list"),
    ({"window": 0, **BR}, "window is 0: it must be at least 1"),
    ({"chunk": 0, **BR}, "chunk is 0"),
    ({"left": -1, **BR}, "left is -1"),
    ({"window": 4, "left": 3, **BR}, "window is 4 and left is 3"),
    ({"causal": True, "right": 1, **BR}, "right is 1 and causal"),
    ({"q_offset": 0, **BR}, "align and q_offset"),
    ({"align": "right"}, 'align is \'right\': it must be "top_left" or "bottom_right"'),
    ({"causal": True}, "does not guess"),
    ({"sinks": [0, np.inf]}, r"sinks\[1\] is inf"),
    ({"scale": float("nan")}, "scale is nan"),
    ({"q": torch.zeros(1, 2, 2, 64, dtype=torch.cfloat).conj().imag}, "q is a lazily negated view"),
]
BAD_TYPES = [
    ({"q": Q.tolist()}, "q is a list: it must be a NumPy array or a torch tensor"),
    ({"k": None}, "k is a NoneType"),
    ({"q": Q.astype(float)}, "q has type f64: it must be f32, f16 or bf16"),
    ({"v": V.astype(np.int16)}, "v has type int16"),
    ({"v": V.astype(">f4")}, "v cannot be read in place"),
    ({"k": torch.zeros(1, 32, 1, 64, device="meta")}, "k cannot be read in place"),
    ({"mask": np.ones(32, np.int64)}, "mask has type i64"),
    ({"mask": [1] * 32}, "mask is a list of integers"),
    ({"kv_len": 2.0}, "kv_len is 2.0: it must be an integer"),
    ({"kv_len": [2.0]}, "kv_len has type f64: it must be i32 or i64"),
    ({"kv_len": "2"}, "kv_len is '2'"),
    ({"window": True}, "window is True"),
    ({"window": (3, 0)}, r"window is \(3, 0\): it must be an integer"),
    ({"causal": "no"}, "causal is 'no'"),
    ({"scale": "1"}, "scale is '1': it must be a number"),
    ({"compute": torch.int16}, "compute is torch.int16"),
]


@pytest.mark.parametrize(
    ("error", "change", "message"),
    [(ValueError, *case) for case in BAD_VALUES] + [(TypeError, *case) for case in BAD_TYPES],
)
def test_refused(error, change, message):
    arguments = {"q": Q, "k": K, "v": V} | change
    out = np.full_like(Q, 7)
    for given in (out, None):
        with pytest.raises(error, match=message):
            bandattn.attention(**arguments, out=given, return_lse=True)
    assert (out == 7).all()


def test_bad_outputs():
    with pytest.raises(ValueError, match="out overlaps q"):
        bandattn.attention(Q, K, V, out=Q)
    frozen = np.zeros_like(Q)
    frozen.flags.writeable = False
    with pytest.raises(ValueError, match="out is read-only"):
        bandattn.attention(Q, K, V, out=frozen)


def test_unknown_options():
    with pytest.raises(TypeError, match="unexpected keyword argument 'is_causal'"):
        bandattn.reference(Q, K, V, is_causal=True)
    with pytest.raises(TypeError, match="unexpected keyword argument 'softcap'"):
        bandattn.key_ranges(1, 2, softcap=3)
    with pytest.raises(ValueError, match="num_threads is -1"):
        bandattn.set_num_threads(-1)


@pytest.mark.parametrize(("kind", "name"), [(1, "CUDA"), (2, "HIP")])
def test_a_build_without_a_back_end_says_so(kind, name):
    if bandattn.info().gpu == name.lower():
        pytest.skip(f"this build has {name}")
    with pytest.raises(ValueError, match=f"BANDATTN_{name}=ON"):
        bandattn._core.attention({"device": (kind, 0, 0)})


def test_two_hip_runtimes_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "6.4")
    kind = _gpu._device_type.__wrapped__
    mappings = []
    for name in ("libamdhip64.so", "libamdhip64.so.6"):
        assert kind() == 2
        mappings.append(np.memmap(tmp_path / name, mode="w+", shape=1))
    with pytest.raises(RuntimeError, match="import torch before bandattn"):
        kind()
