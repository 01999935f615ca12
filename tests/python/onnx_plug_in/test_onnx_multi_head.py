"""com.microsoft MultiHeadAttention, against the stock runtime."""

import numpy as np
import pytest

from onnx_models import assert_agree, normal, ours_and_stock, reason_left, run, session_of
from onnx_nodes import LOWEST, MASKS, MultiHeadNode, multi_head_model


def check(node, subtests):
    shapes = {name: x.shape for name, x in node.feeds.items()}
    with subtests.test(attributes=node.attributes, shapes=shapes):
        model = multi_head_model(node.feeds, node.outputs, **node.attributes)
        assert_agree(*ours_and_stock(model, node.feeds, ["MultiHeadAttention"]))


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("cache", [None, "past", "cross"])
def test_multi_head_attention(cache, mask, dtype, subtests):
    for seed in range(12):
        n = MultiHeadNode(seed, dtype)
        n.make_multi_head(cache, mask)
        check(n, subtests)


def test_multi_head_attention_over_a_buffer_of_fixed_size():
    n = MultiHeadNode(0)
    feeds = {name: n.normal(2, 3, 32) for name in ("query", "key", "value")}
    buffers = {name: n.normal(2, 2, 20, 16) for name in ("past_key", "past_value")}
    outputs, attributes = ["output", "k", "v"], {"num_heads": 2, "unidirectional": 1}
    fixed = feeds | buffers | {"past_length": np.array([7], np.int32)}
    y, k, v = run(session_of(multi_head_model(fixed, outputs, **attributes)), fixed)
    grown = feeds | {name: x[:, :, :7] for name, x in buffers.items()}
    stock = session_of(multi_head_model(grown, outputs, **attributes), plug_in=False)
    assert_agree([y, k[:, :, :10], v[:, :, :10]], run(stock, grown))
    np.testing.assert_array_equal(k[:, :, 10:], buffers["past_key"][:, :, 10:])


def ints(*shape):
    return np.zeros(shape, np.int32)


FEEDS = dict.fromkeys(("query", "key", "value"), normal(2, 3, 8))


def test_a_wholly_masked_row_is_a_softmax_of_its_scores():
    feeds = FEEDS | {"mask": ints(2, 3)}
    ours, stock = ours_and_stock(
        multi_head_model(feeds, num_heads=2), feeds, ["MultiHeadAttention"]
    )
    unmasked = run(session_of(multi_head_model(FEEDS, num_heads=2)), FEEDS)
    for expected in (stock, unmasked):
        assert_agree(ours, expected, tolerance=4e-3)  # f32's spacing at 10000 is a thousandth


@pytest.mark.parametrize("filter_value", [-3.0, LOWEST])
def test_a_causal_mask_that_is_combined_in_parts(filter_value):
    feeds = dict.fromkeys(("query", "key", "value"), normal(2, 2100, 4))
    feeds["mask"] = (normal(2, 2100, 2100) > 0).astype(np.int32)
    attributes = {"num_heads": 1, "unidirectional": 1, "mask_filter_value": filter_value}
    model = multi_head_model(feeds, **attributes)
    assert_agree(*ours_and_stock(model, feeds, ["MultiHeadAttention"]))


def test_values_without_channels():
    """The runtime's kernel crashes on them, so they must not be handed back."""
    feeds = FEEDS | {"value": normal(2, 3, 0), "mask": ints(2, 3)}
    model = multi_head_model(feeds, ["y", "k", "v"], num_heads=2)
    y, k, v = run(session_of(model), feeds)
    assert (y.shape, v.shape) == ((2, 3, 0), (2, 2, 3, 0))
    np.testing.assert_array_equal(k.swapaxes(1, 2).reshape(2, 3, 8), feeds["key"])


def test_a_past_with_narrower_values_is_refused():
    """The runtime's kernel would read past its end."""
    feeds = FEEDS | {"value": normal(2, 3, 16)}
    feeds |= dict.fromkeys(("past_key", "past_value"), normal(2, 2, 5, 4))
    model = multi_head_model(feeds, ["y", "k", "v"], num_heads=2)
    with pytest.raises(Exception, match=r"bandattn: past_value must have shape .* 5, 8\)$"):
        run(session_of(model), feeds)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"query": normal(2, 3, 7)}, "query must have rank 3"),
        ({"key": normal(2, 3, 6)}, "key must have shape"),
        ({"value": normal(2, 4, 8)}, "value must have shape"),
        ({"qkv_bias": normal(23)}, "bias must have shape"),
        ({"mask": ints(5)}, "key mask has 5 elements"),
        ({"mask": ints(2, 4)}, "key mask must have shape"),
        ({"bias": normal(2, 3, 3, 3)}, "attention_bias must have shape"),
        ({"past_key": normal(2, 2, 5, 4)}, "past_value must have shape"),
    ],
)
def test_a_malformed_node_fails_as_it_does_in_the_runtime(change, message):
    feeds = FEEDS | change
    outputs = ["output", "k", "v"] if "past_key" in feeds else ["output"]
    model = multi_head_model(feeds, outputs, num_heads=2)
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        run(session_of(model, plug_in=False), feeds)
    with pytest.raises(Exception, match=f"ONNXRuntimeError.*bandattn: .*{message}"):
        run(session_of(model), feeds)


@pytest.mark.parametrize(
    ("change", "attributes", "reason"),
    [
        ({"cache_indirection": ints(2, 1, 3)}, {}, "cache_indirection"),
        ({}, {"outputs": ["y", "k", "v", "qk"]}, 'further output "qk"'),
        ({}, {"outputs": ["y", "k"]}, "not both present outputs"),
        ({"past_key": normal(2, 2, 1, 4)}, {}, "not both present outputs"),
    ],
)
def test_what_is_left_to_the_runtime(change, attributes, reason):
    model = multi_head_model(FEEDS | change, num_heads=2, **attributes)
    assert reason in reason_left(model)
