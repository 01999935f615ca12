"""`explain` on saved calls, and `watch` on a model's calls."""

import json
import warnings

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import bandattn
import planted
from bandattn.__main__ import main
from bandattn.compat import aiter, flash_attn
from bandattn.doctor import WrongAttentionWarning, explain, watch

INTENDED = {"window": 128, "align": "bottom_right"}


def call(dtype=torch.bfloat16, sq=6, sk=300, heads=4, **changes):
    q, k, v = (torch.randn(2, n, h, 32).to(dtype) for n, h in ((sq, heads), (sk, 2), (sk, 2)))
    sinks = torch.full((heads,), 4.0)
    out = bandattn.attention(q, k, v, **{**INTENDED, "sinks": sinks, **changes})
    return {"q": q, "k": k, "v": v, "out": out, "sinks": sinks}


def saved(folder, tensors, name="call.safetensors"):
    if name.lower().endswith("npz"):
        with open(folder / name, "wb") as file:
            np.savez_compressed(file, **{key: x.numpy() for key, x in tensors.items()})
    else:
        save_file({key: x.contiguous() for key, x in tensors.items()}, folder / name)
    return folder / name


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("changes", "verdict", "kind"),
    [
        ({}, "rounding", None),
        ({"align": "top_left"}, "misread", "top-left alignment"),
        ({"window": 129}, "misread", "window one key too wide"),
        ({"sinks": None}, "misread", "sinks dropped"),
        ({"kv_start": 294}, "misread", "cached prefix skipped"),
        ({"scale": 1 / 32}, "misread", "other scale (1 / D)"),
        ({"window": 50}, "nothing fits", None),
    ],
)
def test_known_mistakes(tmp_path, dtype, changes, verdict, kind):
    found = explain(saved(tmp_path, call(dtype, **changes)), **INTENDED)
    assert (found.verdict, found.kinds[:1]) == (verdict, [kind] * bool(kind))


@pytest.mark.parametrize("place", [{"kv_origin": 100}, {"q_len": [4, 5]}])
def test_known_mistakes_start_from_the_true_position(tmp_path, place):
    offsets = [394, 394] if "kv_origin" in place else [296, 295]
    early = {"align": None, "q_offset": [n - 1 for n in offsets], "window": 127}
    found = explain(saved(tmp_path, call(torch.float32, **place, **early)), **INTENDED, **place)
    assert found.kinds == ["own key hidden"]


@pytest.mark.parametrize(
    ("convention", "words"),
    [
        ("flash-attn", "causal=True window_size=(127,0) softmax_scale=0.3 softcap=0 dropout_p=0.0"),
        ("aiter", "causal window_size=(127,-1,0) softmax_scale=0.3 logits_soft_cap=0"),
        ("gpt-oss", "sliding_window=128 start_q=294 sm_scale=0.3"),
        ("onnx", "is_causal=1 left_window_size=127 past=294 scale=0.3"),
        ("bandattn", "window=128 q_offset=294 scale=0.3"),
    ],
)
def test_options_in_another_librarys_words(tmp_path, convention, words, capsys):
    for window, kinds in ((128, []), (129, ["window one key too wide"])):
        path = saved(tmp_path, call(torch.float32, window=window, scale=0.3))
        status = main(["explain", str(path), "--as", convention, "--json", *words.split()])
        assert (status, json.loads(capsys.readouterr().out)["kinds"]) == (len(kinds), kinds)


def test_the_same_word_means_another_corner_in_another_library(tmp_path):
    path = saved(tmp_path, call(torch.float32, window=None, causal=True, align="top_left"))
    assert explain(path, convention="sdpa", is_causal=True).verdict == "rounding"
    assert explain(path, convention="ck", mask="t:-1,0").verdict == "rounding"
    assert explain(path, convention="flash-attn", causal=True).kinds == ["top-left alignment"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--as sdpa window=3", "as sdpa, the options are is_causal, scale"),
        ("--as ggml max_bias=8", "not max_bias"),
        ("--as flash-attn dropout_p=0.1", "dropout mask"),
        ("--as flash-attn window_size=7", "has no such mask"),
        ("layout=bshd", "no option of attention"),
    ],
)
def test_an_option_is_never_dropped(tmp_path, words, message, capsys):
    assert main(["explain", str(saved(tmp_path, call())), *words.split()]) == 2
    assert message in capsys.readouterr().err


def test_nan_is_called_nan_and_located(tmp_path):
    tensors = call(sq=70)
    tensors["out"][1, 64:, 3] = torch.nan
    assert str(explain(saved(tmp_path, tensors), **INTENDED)) == (
        "The output holds NaN. No known misreading reproduces it. Wrong: sequence 1 of 2; "
        "head 3 of 4; rows 64..69 of 70; the wrong rows are in the last, partial tile of 64."
    )


def test_nan_that_the_inputs_explain_is_no_fault(tmp_path):
    tensors = call()
    tensors["q"][0, 1, 2, 3] = tensors["out"][0, 1, 2] = torch.nan
    assert explain(saved(tmp_path, tensors), **INTENDED).verdict == "rounding"


def test_watch_finds_the_callers_mistake(tmp_path):
    """The kernel is right, but is given W for W - 1. That shows only once the cache passes W."""
    watched = watch(
        flash_attn.flash_attn_func, "flash-attn", expect={"window": 16}, folder=tmp_path
    )
    q, k, v = torch.randn(3, 1, 70, 2, 16).bfloat16()
    with pytest.warns(WrongAttentionWarning, match="window one key too wide") as caught:  # noqa: PT031
        for n in range(1, 70):
            step = q[:, n : n + 1], k[:, :n], v[:, :n]
            out = watched(*step, causal=True, window_size=(16, 0))
    assert torch.equal(out, flash_attn.flash_attn_func(*step, causal=True, window_size=(16, 0)))
    assert (len(caught), caught[0].filename) == (1, __file__)
    assert 1 < watched.checked < 10 < watched.calls
    ((found, dump),) = watched.faults
    assert explain(dump) == found
    assert explain(dump, window=17).verdict == "rounding"


def test_watch_in_other_conventions(tmp_path):
    q, k, v = torch.randn(3, 1, 20, 2, 16)
    starts, heads_first = torch.tensor([0, 8, 20]), [x.transpose(1, 2) for x in (q, k, v)]
    calls = [
        (
            aiter.flash_attn_varlen_func,
            "aiter",
            lambda f: f(q[0], k[0], v[0], starts, starts, 12, 12, causal=True),
            "sinks dropped",
        ),
        (
            planted.dropped_sinks,
            "gpt-oss",
            lambda f: f(q[:, :, :, None], k, v, torch.ones(2), 0.2, 4, torch.tensor([0])),
            "sinks dropped",
        ),
        (
            torch.nn.functional.scaled_dot_product_attention,
            "sdpa",
            lambda f: f(*heads_first, is_causal=True),
            None,
        ),
    ]
    for function, convention, use, kind in calls:
        watched = watch(
            function,
            convention,
            expect={"sinks": torch.ones(2)} if convention == "aiter" else {},
            folder=tmp_path,
        )
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            use(watched)
        assert watched.checked == 1
        assert [explain(dump).kinds for _, dump in watched.faults] == [[kind]] * bool(kind)


def test_watch_leaves_the_models_cache_alone(tmp_path):
    def kernel(q, k_cache, v_cache, k, v, rotary_cos, rotary_sin, cache_seqlens):
        new = k, v, rotary_cos, -rotary_sin, cache_seqlens  # it rotates the other way
        return flash_attn.flash_attn_with_kvcache(q, k_cache, v_cache, *new)

    q, k, v = torch.randn(3, 1, 1, 2, 16)
    angles, caches = torch.randn(9, 8), torch.randn(2, 1, 9, 2, 16)
    watched, unwatched = watch(kernel, "flash-attn", folder=tmp_path), caches.clone()
    wanted = kernel(q, *unwatched, k, v, angles.cos(), angles.sin(), 5)
    with pytest.warns(WrongAttentionWarning):
        assert torch.equal(watched(q, *caches, k, v, angles.cos(), angles.sin(), 5), wanted)
    assert torch.equal(caches, unwatched)


def test_watch_draws_no_random_number(tmp_path):
    qkv, results = torch.randn(3, 1, 4, 2, 16), []
    for function in (watch(flash_attn.flash_attn_func, "flash-attn"), flash_attn.flash_attn_func):
        torch.manual_seed(0)
        results.append(torch.stack([function(*qkv, dropout_p=0.5) for _ in range(2)]))
    assert torch.equal(*results)


def test_a_watched_function_compiles_whole_and_says_that_it_is_not_checked():
    qkv, watched = torch.randn(3, 1, 4, 2, 16), watch(flash_attn.flash_attn_func, "flash-attn")
    with pytest.warns(UserWarning, match="does not check compiled calls"):
        out = torch.compile(watched, backend="eager", fullgraph=True)(*qkv)
    assert torch.equal(out, flash_attn.flash_attn_func(*qkv))


def test_a_check_that_fails_does_not_end_the_program(tmp_path):
    qkv, not_a_folder = torch.randn(3, 1, 4, 2, 16), tmp_path / "file"
    not_a_folder.touch()
    watched = watch(lambda q, k, v, tuning: q, "flash-attn", every=1)
    with pytest.warns(UserWarning, match="could not finish its check.*tuning") as caught:
        results = [watched(*qkv, tuning=1) for _ in range(2)]
    assert (len(caught), watched.checked, torch.equal(results[1], qkv[0])) == (1, 0, True)
    with pytest.warns(WrongAttentionWarning, match="could not be saved"):
        watch(lambda q, k, v: q, "flash-attn", folder=not_a_folder)(*qkv)
