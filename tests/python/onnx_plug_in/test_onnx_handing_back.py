"""Calls that the kernels cannot run as the runtime does are handed back to it."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest
from ml_dtypes import bfloat16

from bandattn.compat.onnxruntime import nodes_left
from onnx_chains import FEEDS, KT, LOWEST, PATTERNS, PRODUCT, REST, B, D, H, S, T, graph_of
from onnx_models import assert_agree, assert_same, attention_model, normal, run, session_of
from onnx_nodes import GroupQueryNode, group_query_model, multi_head_model

NAN, INF = np.float32("nan"), np.float32("inf")
SCALED = PRODUCT + "m = Mul (s, factor)" + REST
RESHAPED = PRODUCT + "flat_s = Reshape (s, between)\na = Add (flat_s, mask)\nm = Reshape (a, after)"
HIDDEN = FEEDS["padding"].swapaxes(2, 3) < 0
PADDING = np.where(FEEDS["padding"], LOWEST, 0).astype(np.float32)
SMALL = {"q": normal(1, 2, 5, D), "k": normal(1, 2, 7, D), "v": normal(1, 2, 7, D)}
FIRST_ROW = np.where(np.arange(35) < 7, LOWEST, 0).astype(np.float32)


def with_number(x, at, number):
    x = x.copy()
    x[at] = number
    return x


# The graph, the feeds that differ from the usual ones, and a part of the reason.
CHAINS = {
    "the channels of a 33 x 33 image": (
        PATTERNS["plain"],
        dict.fromkeys("qkv", normal(1, 1, 6, 33 * 33) / 10),
        "head size 1089",
    ),
    "wide values": (PATTERNS["plain"], {"v": normal(B, H, T, 1025)}, "head size 1025"),
    "no channels": (
        PATTERNS["plain"],
        {"q": normal(B, H, S, 0), "k": normal(B, H, T, 0)},
        "head size 0",
    ),
    "rank 9": (PATTERNS["plain"], {"q": FEEDS["q"][(None,) * 5]}, "rank 9"),
    "a vector of queries": (PATTERNS["plain"], {"q": normal(D), "v": normal(T, D)}, "vector"),
    "a vector of values": (PATTERNS["plain"], {"v": normal(T)}, "vector"),
    "an infinite scale": (SCALED, {"factor": INF}, "scale is inf"),
    "a scale of NaN": (SCALED, {"factor": NAN}, "scale is nan"),
    "a scale that overflows on its way": (
        KT + "big = Mul (q, factor)\ns = MatMul (big, kt)\nm = Div (s, factor)" + REST,
        {"factor": np.float32(3e38)},
        "a scale is huge",
    ),
    "rows reshaped into one": (
        RESHAPED + REST,
        SMALL | {"between": np.array([1, 2, 35]), "after": np.array([1, 2, 5, 7])},
        "a Reshape of the scores",
    ),
    "scores reshaped for good": (
        RESHAPED + REST,
        SMALL | {"between": np.array([1, 2, 35]), "after": np.array([2, 1, 5, 7])},
        "a Reshape of the scores",
    ),
    "NaN in keys that a Where hides": (
        PRODUCT + "m = Where (keep, s, nearly_lowest)" + REST,
        {"k": np.where(HIDDEN, NAN, FEEDS["k"])},
        "a score is huge or not finite",
    ),
    "NaN in hidden values": (
        PATTERNS["a finite mask"],
        {"mask": PADDING, "v": np.where(HIDDEN, NAN, FEEDS["v"])},
        "a value is not finite",
    ),
    "NaN in hidden values in decode": (
        PATTERNS["a finite mask"],
        {"q": normal(B, H, 1, D), "mask": PADDING, "v": np.where(HIDDEN, NAN, FEEDS["v"])},
        "a value is not finite",
    ),
    "hidden keys that outweigh their mask": (
        PATTERNS["a finite mask"],
        {"mask": PADDING / 1e8, "k": np.where(HIDDEN, 1e33 * FEEDS["k"], FEEDS["k"])},
        "a key is huge",
    ),
    "a row of -inf": (PRODUCT + "m = Add (s, infinite)" + REST, {}, "a row is wholly masked"),
    "NaN under a guard": (
        PATTERNS["SDPA with a computed scale"],
        {"q": with_number(FEEDS["q"], (0, 1, 2, 3), NAN)},
        "a score is huge or not finite",
    ),
    "a bias under a mask that rounds the scores": (
        PATTERNS["a bias and a mask"],
        {"mask": np.where(FEEDS["keep"], 0, -1e7).astype(np.float32)},
        "the order of the masks",
    ),
    "a bias that cancels a mask": (
        PATTERNS["GPT-2"],
        {"padding": np.where(FEEDS["keep"], 0, -LOWEST).astype(np.float32)},
        "the order of the masks",
    ),
}


@pytest.mark.parametrize("name", CHAINS)
def test_a_chain(name):
    text, change, reason = CHAINS[name]
    if "between" in change:
        change = change | {"mask": FIRST_ROW}
    model, feeds = graph_of(text, FEEDS | change)
    for given in model.graph.input:
        if given.name in ("q", "v"):
            given.type.tensor_type.ClearField("shape")
    assert reason in assert_same(model, feeds)


@pytest.mark.parametrize("queries", [1, S])
@pytest.mark.parametrize("low", [-1e4, LOWEST])
@pytest.mark.parametrize("block", range(3))
def test_nan_in_one_hidden_block_of_a_long_cache(block, low, queries):
    hidden = np.s_[1, :, 256 * block : 256 * block + 256]
    mask = with_number(np.zeros((2, 1, 700, 1), np.float32), hidden, low).swapaxes(2, 3)
    feeds = {"q": normal(2, 1, queries, D), "k": normal(2, 1, 700, D), "mask": mask}
    feeds["v"] = with_number(feeds["k"], (1, 0, 256 * block + 130), NAN)
    assert "not finite" in assert_same(*graph_of(PATTERNS["a finite mask"], feeds))


QKV = {name: normal(1, 2, 4 + n, 8)[:, :, :4] for n, name in enumerate("QKV")}
PAST = {"past_key": normal(1, 2, 3, 8), "past_value": normal(1, 2, 3, 8)}


@pytest.mark.parametrize("opset", [23, 24, 25])
@pytest.mark.parametrize(
    ("change", "attributes", "reason"),
    [
        (dict.fromkeys("QKV", normal(1, 2, 4, 1025) / 10), {}, "head size 1025"),
        ({}, {"scale": np.nan}, "scale is nan"),
        ({}, {"is_causal": 2}, "is_causal is 2"),
        ({"attn_mask": with_number(normal(4, 4), 1, LOWEST)}, {}, "a row is wholly masked"),
        ({"V": with_number(QKV["V"], (0, 0, 3), INF)}, {"is_causal": 1}, "not finite"),
        ({"Q": np.full((1, 2, 1, 8), -INF), "K": abs(QKV["K"])}, {}, "not finite"),
        (PAST | {"Q": normal(1, 2, 1, 8)}, {"is_causal": 1}, "one causal query"),
    ],
)
def test_a_standard_node(change, attributes, reason, opset):
    feeds = QKV | change
    outputs = ["Y", "present_key", "present_value"]
    assert reason in assert_same(attention_model(feeds, outputs, opset, **attributes), feeds)


@pytest.mark.parametrize("attributes", [{"scale": -0.5}, {"softcap": -0.5}])
def test_odd_attributes_of_opset_25(attributes):
    assert "handed back" in assert_same(attention_model(QKV, **attributes), QKV)


def test_slots_that_no_query_sees_are_not_handed_back():
    clean = QKV | {"nonpad_kv_seqlen": np.array([3]), "attn_mask": normal(4, 4)}
    feeds = clean | {name: with_number(clean[name], np.s_[:, :, 3], NAN) for name in "KV"}
    session = session_of(model := attention_model(feeds, opset=24, is_causal=1))
    assert_agree(run(session, feeds), run(session_of(model, plug_in=False), clean))
    assert nodes_left(session) == []


def test_a_result_stands_if_the_runtime_has_none():
    feeds = QKV | {"Q": with_number(QKV["Q"], (0, 0, 0), NAN)}
    feeds = {name: x.astype(bfloat16) for name, x in feeds.items()}
    [y] = run(session_of(attention_model(feeds)), feeds)
    assert np.argwhere(np.isnan(y.astype(np.float32)).any(-1)).tolist() == [[0, 0, 0]]


@pytest.mark.parametrize("softcap", [0.0, 2.0])
@pytest.mark.parametrize("number", [LOWEST, -INF])
def test_a_group_query_row_whose_bias_hides_every_key(number, softcap):
    """The softcap makes the runtime choose another kernel, which has another answer."""
    node = GroupQueryNode(0, "chunk", options=False)
    node.feeds["bias"] = with_number(node.normal(1, 1, node.tokens, node.total), (0, 0, 1), number)
    node.attributes["softcap"] = softcap
    assert "a row is wholly masked" in assert_same(node.model(), node.feeds)


def test_a_cache_that_is_written_in_place():
    feeds = {"query": np.full((1, 1, 16), NAN), "key": normal(1, 1, 16), "value": normal(1, 1, 16)}
    feeds |= {"seqlens_k": np.array([3], np.int32), "total": np.array(4, np.int32)}
    feeds |= {name: normal(1, 1, 4, 16) for name in ("past_key", "past_value")}
    model = group_query_model(feeds, num_heads=1, kv_num_heads=1)
    stock = run(session_of(model, plug_in=False), feeds)
    session = session_of(model)
    binding = session.io_binding()
    values = {name: onnxruntime.OrtValue.ortvalue_from_numpy(x) for name, x in feeds.items()}
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    binding.bind_output("output")
    for name in ("key", "value"):
        binding.bind_ortvalue_output(f"present_{name}", values[f"past_{name}"])
    session.run_with_iobinding(binding)
    assert len(nodes_left(session)) == 1
    assert_agree([feeds["past_key"], feeds["past_value"]], stock[1:])


@pytest.mark.parametrize(
    ("change", "attributes", "reason"),
    [
        (dict.fromkeys(("query", "key", "value"), normal(1, 3, 1025) / 10), {}, "head size 1025"),
        ({}, {"scale": np.inf}, "scale is inf"),
        ({"mask": np.zeros((1, 5), np.int32)}, {"mask_filter_value": -np.inf}, "wholly masked"),
        ({}, {"unidirectional": 1}, "the last causal query"),
    ],
)
def test_a_multi_head_node(change, attributes, reason):
    feeds = {"query": normal(1, 3, 8), "key": normal(1, 5, 8), "value": normal(1, 5, 8)} | change
    model = multi_head_model(feeds, num_heads=1, **attributes)
    assert reason in assert_same(model, feeds)


def test_several_threads_at_once():
    model, feeds = graph_of(PATTERNS["plain"], FEEDS | {"v": normal(B, H, T, 1025)})
    session, stock = session_of(model), run(session_of(model, plug_in=False), feeds)
    with ThreadPoolExecutor(4) as pool:
        for ours in pool.map(lambda _: run(session, feeds), range(12)):
            assert_agree(ours, stock)
    assert len(nodes_left(session)) == 1
