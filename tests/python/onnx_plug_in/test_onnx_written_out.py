"""Attention that is written out as MatMul, Softmax and MatMul, against the stock runtime."""

import numpy as np
import onnx.parser
import pytest

from onnx_chains import (
    FEEDS,
    PATTERNS,
    PRODUCT,
    REST,
    B,
    D,
    H,
    S,
    T,
    branching,
    graph_of,
)
from onnx_models import (
    assert_agree,
    assert_same,
    normal,
    ours_and_stock,
    reason_left,
    run,
    session_of,
)


@pytest.mark.parametrize("name", PATTERNS)
def test_a_pattern_is_taken_and_agrees(name):
    assert_agree(*ours_and_stock(*graph_of(PATTERNS[name]), ["Softmax"]))


def test_an_old_softmax_over_the_last_axis():
    assert_agree(*ours_and_stock(*graph_of(PATTERNS["BERT"], opset=11), ["Softmax"]))


def test_f16_with_its_softmax_in_f32():
    feeds = {name: FEEDS[name].astype(np.float16) for name in ("q", "k", "v", "padding")}
    text = """m = Add (s, padding)
        wide = Cast <to = 1> (m)
        p = Softmax <axis = -1> (wide)
        narrow = Cast <to = 10> (p)
        y = MatMul (narrow, v)"""
    assert_agree(*ours_and_stock(*graph_of(PRODUCT + text, feeds), ["Softmax"]))


def test_a_row_without_a_visible_key_is_not_zeros():
    model, feeds = graph_of(PATTERNS["a finite mask"])
    [y] = run(session_of(model), feeds)
    np.testing.assert_allclose(y[1, :, 0], FEEDS["v"][1].mean(axis=1), atol=1e-6)


@pytest.mark.parametrize(("queries", "keys"), [(0, 5), (3, 0), (1, 1)])
def test_empty_and_single_tokens(queries, keys):
    feeds = {"q": normal(B, H, queries, D), "k": normal(B, H, keys, D), "v": normal(B, H, keys, 8)}
    assert_same(*graph_of(PATTERNS["plain"], feeds))


def test_one_attention_straight_after_another():
    text = """o = MatMul (p, k)
        ot = Transpose <perm = [0, 2, 1, 3]> (o)
        nk = Neg (k)
        next_kt = Transpose <perm = [0, 1, 3, 2]> (nk)
        scaled = Mul (ot, half)
        next_q = Transpose <perm = [0, 2, 1, 3]> (scaled)
        next_s = MatMul (next_q, next_kt)
        next_p = Softmax <axis = -1> (next_s)
        y = MatMul (next_p, v)"""
    model, feeds = graph_of(PRODUCT + "p = Softmax <axis = -1> (s)\n" + text)
    assert_agree(*ours_and_stock(model, feeds, ["Softmax"] * 2))


def test_branches_that_use_the_same_names():
    model, feeds = branching("a finite mask", "plain")
    for which in (True, False):
        assert_agree(*ours_and_stock(model, feeds | {"which": np.array(which)}, ["Softmax"] * 2))


@pytest.mark.parametrize(
    ("text", "outputs", "reason"),
    [
        (PATTERNS["plain"], ["y", "p"], "its weights are used elsewhere"),
        (PATTERNS["plain"], ["y", "s"], "its scores are used elsewhere"),
        (PATTERNS["plain"] + "\nz = Neg (p)", ["y", "z"], "its weights are used elsewhere"),
        (PATTERNS["plain"] + "\nz = Neg (m)", ["y", "z"], "its scores are used elsewhere"),
        (PATTERNS["plain"].replace("-1", "2"), ["y"], "its axis is not known to be the last"),
        (PRODUCT + "m = Tanh (s)" + REST, ["y"], "its scores come from a Tanh node"),
        (PRODUCT + "m = Mul (s, bias)" + REST, ["y"], "its scores come from a Mul node"),
        (PRODUCT + "m = Where (keep, s, low)" + REST, ["y"], "its scores come from a Where node"),
        (PRODUCT + "a = Add (s, bias)\nm = Mul (a, half)" + REST, ["y"], "its scores are scaled"),
        ("m = MatMul (q, turned_k)" + REST, ["y"], "its keys are stored transposed"),
        (
            PRODUCT + "p = Softmax <axis = -1> (s)\nw = Mul (p, bias)\ny = MatMul (w, v)",
            ["y"],
            "its weights go to a Mul node",
        ),
    ],
)
def test_what_is_left_to_the_runtime(text, outputs, reason):
    model, feeds = graph_of(text, outputs=outputs)
    assert reason_left(model).startswith(reason)
    assert_agree(*ours_and_stock(model, feeds, []))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"k": normal(B, H, T, D + 1)}, "16 channels, and the keys 17"),
        ({"v": normal(B, H, T + 1, D)}, "150 keys, and 151 values"),
        ({"k": normal(B, 2, T, D), "v": normal(B, 2, T, D)}, "sizes 4 and 2 do not broadcast"),
        ({"mask": normal(B, 1, S, T + 1)}, "sizes 150 and 151 do not broadcast"),
    ],
)
def test_shapes_that_do_not_fit_fail_as_they_do_in_the_runtime(change, message):
    model, feeds = graph_of(PATTERNS["a finite mask"], FEEDS | change)
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        run(session_of(model, plug_in=False), feeds)
    with pytest.raises(Exception, match=f"ONNXRuntimeError.*bandattn: .*{message}"):
        run(session_of(model), feeds)


def test_a_chain_whose_result_is_not_used():
    model, feeds = graph_of(PATTERNS["plain"] + "\nz = Neg (q)", outputs=["z"])
    assert reason_left(model) == "its result is not used"
    assert_agree(*ours_and_stock(model, feeds, []))


def test_a_cast_that_rounds_the_scores():
    feeds = FEEDS | {"q": 100 * FEEDS["q"]}
    text = PRODUCT + "half_s = Cast <to = 10> (s)\nm = Cast <to = 1> (half_s)" + REST
    model, feeds = graph_of(text, feeds)
    assert reason_left(model).startswith("its scores come from a Cast node")
    assert_agree(*ours_and_stock(model, feeds, []))


def test_a_cast_that_rounds_the_weights():
    text = "p = Softmax <axis = -1> (s)\nh = Cast <to = 10> (p)\nw = Cast <to = 1> (h)\n"
    model, feeds = graph_of(PRODUCT + text + "y = MatMul (w, v)")
    assert reason_left(model).startswith("its weights go to a Cast node")
    assert_agree(*ours_and_stock(model, feeds, []))


@pytest.mark.parametrize(
    ("batch", "queries", "keys"), [(2, 200, 40_000), (7, 30, 50_000), (1100, 1, 4000)]
)
def test_masks_that_are_combined_in_parts(batch, queries, keys):
    """Some rows of a sequence at a time, some sequences at a time, and the same in decode."""
    feeds = {"q": normal(batch, 1, queries, 1)} | {x: normal(batch, 1, keys, 1) for x in "kv"}
    feeds |= {"keep": normal(batch, 1, queries, 1) < 1, "padding": 3 * normal(batch, 1, 1, keys)}
    assert_agree(*ours_and_stock(*graph_of(PATTERNS["GPT-2"], feeds), ["Softmax"]))


@pytest.mark.parametrize("text", ["m = Add (s, s)" + REST, "p = Softmax (s)\ny = MatMul (p, p)"])
def test_a_node_that_uses_one_value_twice(text):
    model, _ = graph_of(PRODUCT + text)
    assert reason_left(model).endswith("are used elsewhere")


@pytest.mark.parametrize(
    ("captured", "taken"), [("y", ["Softmax"]), ("p", []), ("m", []), ("kt", [])]
)
def test_a_value_that_a_branch_uses(captured, taken):
    branch = f"branch () => (float[a, b, c, d] inner) {{ inner = Neg ({captured}) }}"
    text = f"\nz = If (which) <then_branch = {branch}, else_branch = {branch}>"
    outputs = ["z"] if captured == "y" else ["y", "z"]
    model, feeds = graph_of(PATTERNS["plain"] + text, FEEDS | {"which": np.array(True)}, outputs)
    assert_agree(*ours_and_stock(model, feeds, taken))


@pytest.mark.parametrize("number", [1, np.nan])
def test_a_chain_in_a_loop(number):
    """It takes its keys, its values and its scale from the graph around it."""
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 18]>
        outer (float[3, 8] x, float[5, 8] k) => (float[3, 8] y)
        <float half = {0.5}, int64 n = {3}> {
            y = Loop (n, "", x) <body = body (int64 i, bool go, float[3, 8] q)
                                  => (bool on, float[3, 8] o) {
                on = Identity (go)
                kt = Transpose <perm = [1, 0]> (k)
                s = MatMul (q, kt)
                m = Mul (s, half)
                p = Softmax (m)
                o = MatMul (p, k)
            }>
        }""")
    feeds = {"x": normal(3, 8), "k": normal(5, 8)}
    feeds["x"][0] *= number
    assert bool(assert_same(model, feeds)) == np.isnan(number)
