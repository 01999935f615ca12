"""Quantised caches from Python, against the quantisers of gguf, torch and ml_dtypes."""

import gguf
import ml_dtypes
import numpy as np
import pytest
import torch

import bandattn
from definition import assert_defined

# gguf cannot write iq4_nl, so tests/ggml holds that to ggml itself.
GGUF_TYPES = {
    name: gguf.GGMLQuantizationType[name.upper()]
    for name in ("q8_0", "q5_1", "q5_0", "q4_1", "q4_0")
}
CODE_TYPES = {torch.int8: 127, torch.float8_e4m3fn: 448, torch.float8_e5m2: 57344}
BAND = {"causal": True, "align": "bottom_right"}


def hard_blocks():
    """Blocks of every magnitude, subnormal ones too, and blocks full of ties."""
    rng = np.random.default_rng(0)
    any_size = rng.standard_normal((3000, 32)) * 2.0 ** rng.integers(-140, 20, (3000, 1))
    halves = rng.integers(-254, 255, (500, 32)) / 2
    halves[:, 7] = 127
    equal_peaks = rng.integers(-16, 17, (499, 32)) / 2
    blocks = np.concatenate([any_size, halves, equal_peaks, np.zeros((1, 32))])
    return blocks.astype(np.float32).reshape(2, 250, 2, 128)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # gguf's, where 1 / d overflows
@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
@pytest.mark.parametrize("name", GGUF_TYPES)
def test_the_bytes_are_ggmls(name, dtype):
    k = hard_blocks().astype(dtype)
    if name.endswith("_1"):  # a minimum of -0 would be stored as such
        k[k == 0] = 0
    wanted = gguf.quantize(k.astype(np.float32) + 0, GGUF_TYPES[name])  # + 0 clears the sign of 0
    cache = np.zeros_like(wanted)
    bandattn.append(cache, None, k, None, at=0, k_format=name)
    blocks, theirs = (x.reshape(k.size // 32, -1) for x in (cache, wanted))
    header = theirs[:, : 4 if name.endswith("_1") else 2].view(np.float16)
    overflows = np.isinf(header).any(1)  # there ours saturate
    assert overflows.mean() < 0.02 * header.shape[1]
    np.testing.assert_array_equal(blocks[~overflows], theirs[~overflows])
    numbers = bandattn.dequantize(cache, format=name)
    np.testing.assert_array_equal(numbers, gguf.dequantize(cache, GGUF_TYPES[name]), strict=True)
    assert np.isfinite(numbers).all()


def codes_of(x, dtype):
    if dtype == torch.int8:
        return x.round().clamp(-128, 127).to(dtype)
    return x.clamp(-CODE_TYPES[dtype], CODE_TYPES[dtype]).to(dtype)


@pytest.mark.parametrize("dtype", CODE_TYPES)
def test_the_codes_are_torchs(dtype):
    k = torch.randn(2, 300, 3, 20) * 2 ** torch.randint(-12, 12, (2, 300, 3, 20)).float()
    given, computed = torch.rand(3, 20) / 50, torch.empty(2, 300, 3, 1)
    k_cache, v_cache = torch.empty((2, *k.shape), dtype=dtype)
    bandattn.append(
        k_cache, v_cache, k, k, at=0, k_scale=given, v_scale=computed, compute_v_scale=True
    )
    assert torch.equal(computed, k.abs().amax(-1, keepdim=True) / CODE_TYPES[dtype])
    for cache, scale in (k_cache, given), (v_cache, computed):
        assert torch.equal(cache.float(), codes_of(k / scale, dtype).float())
        assert torch.equal(bandattn.dequantize(cache, scale=scale), cache.float() * scale)


def mixed_cache():
    """Keys in int8 with a scale for each token, and values in q4_0."""
    q, k, v = torch.randn(2, 3, 4, 16), torch.randn(2, 40, 2, 16), torch.randn(2, 40, 2, 64)
    cache = torch.empty_like(k, dtype=torch.int8), torch.empty(2, 40, 2, 36, dtype=torch.uint8)
    options = {"k_scale": torch.empty(2, 40, 2, 1), "v_format": "q4_0"}
    bandattn.append(*cache, k, v, at=0, compute_k_scale=True, **options)
    return q, *cache, options


def test_attention_the_reference_and_the_weights():
    q, k, v, options = mixed_cache()
    keys = k.double() * options["k_scale"]
    values = torch.from_numpy(gguf.dequantize(v.numpy(), GGUF_TYPES["q4_0"]))
    assert_defined(bandattn.attention(q, k, v, **BAND, **options), q, keys, values, causal=True)
    wanted = bandattn.reference(q, keys, values, **BAND)
    assert torch.equal(bandattn.reference(q, k, v, **BAND, **options), wanted)
    assert torch.equal(bandattn.weights(q, k, **options), bandattn.weights(q, keys))


@pytest.mark.parametrize("scale", [0.25, np.float32(0.25), [[0.25], [0.25]], np.float16([0.25])])
@pytest.mark.parametrize("dtype", [np.int8, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2])
def test_numpy_caches_and_each_way_to_write_a_scale(dtype, scale):
    rng = np.random.default_rng(0)
    q, k = rng.standard_normal((1, 1, 2, 8), np.float32), rng.integers(-8, 9, (1, 9, 2, 8))
    codes, numbers = k.astype(dtype), k.astype(np.float32) / 4
    out = bandattn.attention(q, codes, codes, k_scale=scale, v_scale=scale)
    np.testing.assert_array_equal(out, bandattn.attention(q, numbers, numbers))


def test_the_operator_takes_them():
    q, k, v, options = mixed_cache()
    options |= {"alibi_slopes": torch.rand(4), **BAND}
    wanted = bandattn.attention(q, k, v, **options)
    compiled = torch.compile(bandattn.attention, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(q, k, v, **options), wanted)
    options["k_scale"] = 0.01
    assert torch.equal(compiled(q, k, v, **options), bandattn.attention(q, k, v, **options))
    with torch.autocast("cpu", torch.bfloat16):
        out = bandattn.attention(q, k, v, **options)
    assert torch.equal(out, bandattn.attention(q.bfloat16(), k, v, **options))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"k_scale": None}, ValueError, "k_scale is not given"),
        ({"k_scale": [1.0, 1.0]}, ValueError, r"k_scale has shape \(2\)"),
        ({"k_scale": True}, TypeError, "k_scale is True"),
        ({"k_scale": "1"}, TypeError, "k_scale is '1'"),
        ({"k_scale": torch.ones(1, requires_grad=True)}, ValueError, "k_scale requires a grad"),
        ({"v_format": "Q4_0"}, ValueError, "v_format is 'Q4_0'"),
        ({"v_format": None}, TypeError, "v_format is not given"),
        ({"v_format": "q8_0"}, ValueError, "v has rows of 36 bytes"),
        ({"k_format": "q8_0"}, TypeError, "k_format is q8_0 but k has type i8"),
        ({"q": torch.ones(2, 3, 4, 16, requires_grad=True)}, ValueError, "a quantised cache"),
        ({"k": torch.ones(2, 40, 2, 16).to(torch.float8_e4m3fnuz)}, TypeError, "e4m3fnuz"),
    ],
)
def test_refusals(change, error, message):
    q, k, v, options = mixed_cache()
    with pytest.raises(error, match=message):
        bandattn.attention(**{"q": q, "k": k, "v": v, **options, **change})


def test_a_scale_to_compute_must_be_a_writable_array():
    k, cache = np.ones((1, 1, 1, 4), np.float32), np.zeros((1, 1, 1, 4), np.int8)
    frozen = np.broadcast_to(np.float32(1), (1, 1, 1, 1))
    for scale, message in ([[[[1.0]]]], "must be a NumPy array"), (frozen, "read-only"):
        with pytest.raises((TypeError, ValueError), match=message):
            bandattn.append(cache, None, k, None, at=0, k_scale=scale, compute_k_scale=True)
    assert not cache.any()
