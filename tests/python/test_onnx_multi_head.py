"""com.microsoft MultiHeadAttention and Attention, against the stock runtime."""

import numpy as np
import pytest
from onnx.numpy_helper import from_array

from onnx_models import assert_agree, normal, ours_and_stock, reason_left, run, session_of
from onnx_nodes import LOWEST, MASKS, MultiHeadNode, multi_head_model


def check(node, operator, subtests):
    shapes = {name: x.shape for name, x in node.feeds.items()}
    with subtests.test(attributes=node.attributes, shapes=shapes):
        model = multi_head_model(operator, node.feeds, node.outputs, **node.attributes)
        assert_agree(*ours_and_stock(model, node.feeds, [operator]))


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("mask", [form for form in MASKS if form != "ends and starts"])
@pytest.mark.parametrize("cache", [None, "past", "cross"])
def test_multi_head_attention(cache, mask, dtype, subtests):
    for seed in range(12):
        n = MultiHeadNode(seed, dtype)
        n.make_multi_head(cache, mask)
        check(n, "MultiHeadAttention", subtests)


def test_multi_head_attention_over_a_buffer_of_fixed_size():
    n = MultiHeadNode(0)
    feeds = {name: n.normal(2, 3, 32) for name in ("query", "key", "value")}
    buffers = {name: n.normal(2, 2, 20, 16) for name in ("past_key", "past_value")}
    outputs, attributes = ["output", "k", "v"], {"num_heads": 2, "unidirectional": 1}
    fixed = feeds | buffers | {"past_length": np.array([7], np.int32)}
    y, k, v = run(
        session_of(multi_head_model("MultiHeadAttention", fixed, outputs, **attributes)), fixed
    )
    grown = feeds | {name: x[:, :, :7] for name, x in buffers.items()}
    stock = session_of(
        multi_head_model("MultiHeadAttention", grown, outputs, **attributes), plug_in=False
    )
    assert_agree([y, k[:, :, :10], v[:, :, :10]], run(stock, grown))
    np.testing.assert_array_equal(k[:, :, 10:], buffers["past_key"][:, :, 10:])


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("has_past", [False, True])
def test_attention_with_its_projection(has_past, mask, subtests):
    for seed in range(12):
        n = MultiHeadNode(seed)
        n.make_projected(has_past, mask)
        check(n, "Attention", subtests)


@pytest.mark.parametrize("tokens", [1, 2, 17, 64, 65, 300])
def test_a_projection_with_constant_weights(tokens):
    """The plug-in keeps them transposed, and swaps the Gemm's operands for a few tokens."""
    constants = {"weights": normal(36, 120) / 6, "qkv_bias": normal(120)}
    feeds = {"input": normal(1, tokens, 36)}
    model = multi_head_model("Attention", feeds | constants, num_heads=5)
    del model.graph.input[1:]
    model.graph.initializer.extend(from_array(x, name) for name, x in constants.items())
    assert_agree(*ours_and_stock(model, feeds, ["Attention"]))


def ints(*shape):
    return np.zeros(shape, np.int32)


FEEDS = {
    "MultiHeadAttention": dict.fromkeys(("query", "key", "value"), normal(2, 3, 8)),
    "Attention": {"input": normal(2, 3, 8), "weights": normal(8, 24) / 3, "qkv_bias": normal(24)},
}


@pytest.mark.parametrize("operator", FEEDS)
def test_a_wholly_masked_row_is_a_softmax_of_its_scores(operator):
    feeds = FEEDS[operator] | {"mask": ints(2, 3)}
    ours, stock = ours_and_stock(multi_head_model(operator, feeds, num_heads=2), feeds, [operator])
    unmasked = run(
        session_of(multi_head_model(operator, FEEDS[operator], num_heads=2)), FEEDS[operator]
    )
    for expected in (stock, unmasked):
        assert_agree(ours, expected, tolerance=4e-3)  # f32's spacing at 10000 is a thousandth


@pytest.mark.parametrize("filter_value", [-3.0, LOWEST])
def test_a_causal_mask_that_is_combined_in_parts(filter_value):
    feeds = dict.fromkeys(("query", "key", "value"), normal(2, 2100, 4))
    feeds["mask"] = (normal(2, 2100, 2100) > 0).astype(np.int32)
    attributes = {"num_heads": 1, "unidirectional": 1, "mask_filter_value": filter_value}
    model = multi_head_model("MultiHeadAttention", feeds, **attributes)
    assert_agree(*ours_and_stock(model, feeds, ["MultiHeadAttention"]))


def test_values_without_channels():
    """The runtime's kernel crashes on them, so they must not be handed back."""
    feeds = FEEDS["MultiHeadAttention"] | {"value": normal(2, 3, 0), "mask": ints(2, 3)}
    model = multi_head_model("MultiHeadAttention", feeds, ["y", "k", "v"], num_heads=2)
    y, k, v = run(session_of(model), feeds)
    assert (y.shape, v.shape) == ((2, 3, 0), (2, 2, 3, 0))
    np.testing.assert_array_equal(k.swapaxes(1, 2).reshape(2, 3, 8), feeds["key"])


def test_a_past_with_narrower_values_is_refused():
    """The runtime's kernel would read past its end."""
    feeds = FEEDS["MultiHeadAttention"] | {"value": normal(2, 3, 16)}
    feeds |= dict.fromkeys(("past_key", "past_value"), normal(2, 2, 5, 4))
    model = multi_head_model("MultiHeadAttention", feeds, ["y", "k", "v"], num_heads=2)
    with pytest.raises(Exception, match=r"bandattn: past_value must have shape .* 5, 8\)$"):
        run(session_of(model), feeds)


def test_a_mask_with_one_key_is_a_placeholder():
    feeds = FEEDS["Attention"] | {"mask": ints(2, 1)}
    assert_agree(
        *ours_and_stock(multi_head_model("Attention", feeds, num_heads=2), feeds, ["Attention"])
    )


@pytest.mark.parametrize(
    ("operator", "change", "message"),
    [
        ("MultiHeadAttention", {"query": normal(2, 3, 7)}, "query must have rank 3"),
        ("MultiHeadAttention", {"key": normal(2, 3, 6)}, "key must have shape"),
        ("MultiHeadAttention", {"value": normal(2, 4, 8)}, "value must have shape"),
        ("MultiHeadAttention", {"qkv_bias": normal(23)}, "bias must have shape"),
        ("MultiHeadAttention", {"mask": ints(5)}, "key mask has 5 elements"),
        ("MultiHeadAttention", {"mask": ints(2, 4)}, "key mask must have shape"),
        ("MultiHeadAttention", {"bias": normal(2, 3, 3, 3)}, "attention_bias must have shape"),
        ("MultiHeadAttention", {"past_key": normal(2, 2, 5, 4)}, "past_value must have shape"),
        ("Attention", {"weights": normal(7, 24)}, "a row for each of its channels"),
        ("Attention", {"weights": normal(8, 25), "qkv_bias": normal(25)}, "25 columns"),
        ("Attention", {"qkv_bias": normal(23)}, "bias must have shape"),
        ("Attention", {"mask": ints(2, 1, 3, 3)}, "key mask must have shape"),
        ("Attention", {"past": normal(2, 2, 2, 5, 3)}, "past must have shape"),
        ("Attention", {"past": normal(2, 2, 2, 5, 4)}, "needs its present"),
    ],
)
def test_a_malformed_node_fails_as_it_does_in_the_runtime(operator, change, message):
    feeds = FEEDS[operator] | change
    outputs = ["output", "k", "v"] if "past_key" in feeds else ["output"]
    model = multi_head_model(operator, feeds, outputs, num_heads=2)
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        run(session_of(model, plug_in=False), feeds)
    with pytest.raises(Exception, match=f"ONNXRuntimeError.*bandattn: .*{message}"):
        run(session_of(model), feeds)


@pytest.mark.parametrize(
    ("operator", "change", "attributes", "reason"),
    [
        ("MultiHeadAttention", {"cache_indirection": ints(2, 1, 3)}, {}, "cache_indirection"),
        ("MultiHeadAttention", {}, {"outputs": ["y", "k", "v", "qk"]}, 'further output "qk"'),
        ("MultiHeadAttention", {}, {"outputs": ["y", "k"]}, "not both present outputs"),
        ("MultiHeadAttention", {"past_key": normal(2, 2, 1, 4)}, {}, "not both present outputs"),
        ("Attention", {}, {"do_rotary": 1}, "it sets do_rotary"),
        ("Attention", {}, {"past_present_share_buffer": 1}, "past_present_share_buffer"),
    ],
)
def test_what_is_left_to_the_runtime(operator, change, attributes, reason):
    model = multi_head_model(operator, FEEDS[operator] | change, num_heads=2, **attributes)
    assert reason in reason_left(model)
