"""`probe` recovers the options that a function was given, and `mask` translates a band into each
convention."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import bandattn
import planted
from bandattn.__main__ import main
from bandattn.doctor import UsageError, probe
from bandattn.doctor._cases.case import visible_by_definition
from bandattn.doctor._conventions.from_convention import from_convention
from bandattn.doctor._conventions.to_convention import WITH_BANDS, to_convention


@pytest.mark.parametrize("dtype", ["f32", "bf16", "f16"])
def test_everything_at_once(dtype):
    band = {"window": 20, "q_offset": -2, "sink_tokens": 3, "kv_len": 140}
    scores = {"scale": 0.3, "softcap": 5.0, "sinks": [0.0, 1.0, 2.0, -1.0]}
    found = probe(
        partial(bandattn.attention, **band, **scores, return_lse=True),
        150,
        160,
        softcap=5,
        dtype=dtype,
    )
    assert found.band == band
    assert [found.scale, found.softcap, *found.sinks] == pytest.approx(
        [0.3, 5, *scores["sinks"]], rel=0.03, abs=0.02
    )
    assert (found.softcap_order, found.kv_head_of) == ("after the scale", [0, 0, 1, 1])
    assert (found.empty_rows, found.lse_base, found.leaks) == ("0", "e", False)


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
def test_a_plain_call(dtype):
    found = probe(bandattn.attention, 3, 70, dtype=dtype)
    assert (found.band, found.softcap, found.sinks, found.lse_base) == ({}, None, None, None)
    assert found.scale == pytest.approx(0.125, rel=0.01)
    assert "keys 0..69 (70 keys): no mask" in str(found)


def test_a_kernel_with_unusual_conventions():
    def kernel(q, k, v):
        if q.dtype != torch.float16:
            raise TypeError("only f16")
        seen = planted.band(4, 9, -1, -1, 0)
        out = planted.masked(q, k, v, seen, softcap=30 * 0.125, interleave=True)
        return out / seen.any(1)[:, None, None], torch.log2(seen.sum(1)).expand(1, 4, 4)

    found = probe(kernel, 4, 9, softcap=30)
    assert (found.softcap_order, found.kv_head_of) == ("before the scale", [0, 1, 0, 1])
    assert (found.empty_rows, found.lse_base, found.leaks) == ("NaN", "2", True)
    with pytest.raises(UsageError, match="only f16"):
        probe(kernel, 4, 9, dtype="f32")


def test_chunks_a_large_cap_and_no_band():
    found = probe(partial(bandattn.attention, causal=True, chunk=5, softcap=50.0), 12, 12)
    assert found.band == {"causal": True, "q_offset": 0, "chunk": 5}
    assert math.isclose(found.softcap, 50, rel_tol=0.02)
    assert probe(partial(bandattn.attention, mask=[True, False] * 3), 2, 6).band is None


@given(
    st.integers(1, 6),
    st.integers(1, 9),
    st.integers(-3, 9),
    st.none() | st.integers(0, 5),
    st.none() | st.integers(0, 5),
    st.sampled_from(WITH_BANDS),
)
def test_a_translation_keeps_the_mask(sq, sk, offset, left, right, convention):
    options = {
        name: x
        for name, x in {"q_offset": offset, "left": left, "right": right}.items()
        if x is not None
    }
    if (keywords := to_convention(convention, options, sq, sk)) is not None:
        again = visible_by_definition(sq, sk, from_convention(convention, keywords))
        assert (
            again
            == planted.band(
                sq, sk, offset, -1 if left is None else left, -1 if right is None else right
            ).numpy()
        ).all()


@pytest.mark.parametrize(
    "arguments",
    [
        ["window=3", "align=bottom_right"],
        ["--as", "ck", "b:2,0"],
        ["--as", "flash-attn", "causal=true,", "window_size=(2, 0)"],
        ["is_causal", "left_window_size=2", "past=3", "--as", "onnx"],
        ["--as", "gpt-oss", "sliding_window=3", "start_q=3"],
    ],
)
def test_the_mask_command(arguments, capsys, tmp_path):
    assert main(["mask", "2", "5", *arguments, "--picture", str(tmp_path / "mask.png")]) == 0
    printed = capsys.readouterr().out
    assert printed.startswith(".###.\n..###\n")
    for line in (
        "causal=True, window_size=(2, 0)",
        "sliding_window=3, start_q=3",
        "mask='b:2,0'",
        "sdpa        cannot",
    ):
        assert line in printed
    assert (np.asarray(Image.open(tmp_path / "mask.png"))[8::16, 8::16] < 128).tolist() == [
        [0, 1, 1, 1, 0],
        [0, 0, 1, 1, 1],
    ]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["causal"], "does not guess"),
        (["windw=3"], "windw"),
        (["--as", "sdpa", "window=3"], "'window'"),
        (["--as", "ck", "q:1"], "q:1"),
    ],
)
def test_a_bad_mask_gets_one_line(arguments, words, capsys):
    assert main(["mask", "2", "5", *arguments]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert words in line


def test_the_info_command(capsys):
    assert main(["info"]) == 0
    assert f"isa          {bandattn.info().isa}" in capsys.readouterr().out
