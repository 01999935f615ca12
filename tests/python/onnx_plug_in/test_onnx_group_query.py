"""com.microsoft GroupQueryAttention, against the stock runtime."""

import ml_dtypes
import numpy as np
import onnxruntime
import pytest

import bandattn
from onnx_models import (
    assert_agree,
    ours_and_stock,
    reason_left,
    run,
    session_of,
)
from onnx_nodes import STEPS, GroupQueryNode, group_query_model

TAKEN = ["GroupQueryAttention"]


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("step", STEPS)
def test_random_nodes_agree_with_the_runtime(step, dtype, subtests):
    for seed in range(30):
        node = GroupQueryNode(seed, step, dtype)
        with subtests.test(seed=seed, attributes=node.attributes, inputs=list(node.feeds)):
            ours, stock = ours_and_stock(node.model(), node.feeds, TAKEN)
            assert [x.shape for x in ours] == [x.shape for x in stock]
            assert_agree(node.specified(ours), node.specified(stock))


@pytest.mark.parametrize("mode", ["PER_TENSOR", "PER_CHANNEL"])
@pytest.mark.parametrize("step", STEPS[:4])
def test_an_int8_cache_agrees_with_the_runtime(step, mode, subtests):
    for seed in range(10):
        node = GroupQueryNode(seed, step)
        node.quantize(mode)
        with subtests.test(seed=seed, attributes=node.attributes, inputs=list(node.feeds)):
            ours, stock = map(node.specified, ours_and_stock(node.model(), node.feeds, TAKEN))
            # The runtime multiplies by the scale's reciprocal, so a tie may round the other way.
            assert_agree(ours[1:], stock[1:], tolerance=1)
            ties = sum(np.count_nonzero(a != b) for a, b in zip(ours[1:], stock[1:], strict=True))
            assert ties <= 2
            assert_agree(ours[:1], stock[:1], tolerance=0.04 if ties else None)


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_an_fp8_cache_follows_the_definition(dtype):
    """The runtime has no kernel for it on the CPU."""
    node = GroupQueryNode(1, "decode", dtype, options=False)
    node.quantize("PER_CHANNEL", ml_dtypes.float8_e4m3fn)
    y, *caches = run(session_of(node.model()), node.feeds)
    packed = node.feeds["query"].reshape(node.batch, 1, -1, node.dim)  # this seed packs QKV
    q = packed[:, :, : node.heads]
    k, v = (
        (cache.astype(np.float32) * node.feeds[scale]).swapaxes(1, 2)
        for cache, scale in zip(caches, ("k_scale", "v_scale"), strict=True)
    )
    newest = packed[:, 0, node.heads : -node.kv_heads].astype(np.float32)
    np.testing.assert_allclose(k[range(node.batch), node.past], newest, rtol=2**-4, atol=1e-4)
    expected = bandattn.reference(q, k, v, kv_len=node.lengths).reshape(y.shape)
    rounding = ml_dtypes.finfo(dtype).eps
    np.testing.assert_allclose(y.astype(np.float64), expected, rtol=float(rounding), atol=2e-5)


def test_a_present_in_the_memory_of_its_past():
    node = GroupQueryNode(3, "decode")
    node.feeds |= {
        name: node.normal(node.batch, node.kv_heads, node.total + 5, node.dim)
        for name in ("past_key", "past_value")
    }
    results = []
    for plug_in in (True, False):
        session = session_of(node.model(), plug_in)
        feeds = {name: x.copy() for name, x in node.feeds.items()}
        values = {name: onnxruntime.OrtValue.ortvalue_from_numpy(x) for name, x in feeds.items()}
        binding = session.io_binding()
        for name, value in values.items():
            binding.bind_ortvalue_input(name, value)
        binding.bind_output("output")
        for name in ("key", "value"):
            binding.bind_ortvalue_output(f"present_{name}", values[f"past_{name}"])
        session.run_with_iobinding(binding)
        results.append([binding.get_outputs()[0].numpy(), feeds["past_key"], feeds["past_value"]])
    assert_agree(*results)
    changed = (results[0][1] != node.feeds["past_key"]).any(axis=(1, 3))
    assert np.nonzero(changed)[1].tolist() == node.past.tolist()


def decode_feeds():
    return {
        "query": np.ones((1, 1, 32), np.float32),
        **dict.fromkeys(("key", "value"), np.ones((1, 1, 16), np.float32)),
        **dict.fromkeys(("past_key", "past_value"), np.ones((1, 1, 4, 16), np.float32)),
        "seqlens_k": np.array([4], np.int32),
        "total": np.array(5, np.int32),
    }


def test_heads_without_channels():
    """The runtime's kernel crashes on them, so they must not be handed back."""
    feeds = {name: x[..., :0] if x.ndim > 1 else x for name, x in decode_feeds().items()}
    outputs = run(session_of(group_query_model(feeds, num_heads=2, kv_num_heads=1)), feeds)
    assert [x.shape for x in outputs] == [(1, 1, 0), (1, 1, 5, 0), (1, 1, 5, 0)]


def test_position_ids_of_rank_1_are_refused():
    """The runtime's kernel would abort."""
    feeds = decode_feeds() | {"cos": floats(5, 8), "sin": floats(5, 8)}
    feeds["position_ids"] = np.array([4])
    session = session_of(group_query_model(feeds, num_heads=2, kv_num_heads=1, do_rotary=1))
    with pytest.raises(Exception, match=r"position_ids must have shape .* \(1, 1\)$"):
        run(session, feeds)


def floats(*shape):
    return np.ones(shape, np.float32)


@pytest.mark.parametrize(
    ("change", "attributes", "message"),
    [
        ({"seqlens_k": np.array([5], np.int32)}, {}, "seqlens_k is 5"),
        ({"seqlens_k": np.array([-1], np.int32)}, {}, "seqlens_k is -1"),
        ({"seqlens_k": np.array([2**31 - 1], np.int32)}, {}, "seqlens_k is 2147483647"),
        ({"seqlens_k": np.array([4, 4], np.int32)}, {}, "one element for each of 1"),
        ({"seqlens_k": np.array([7], np.int32), "total": np.array(8, np.int32)}, {}, "past of 7"),
        ({"total": np.array(0, np.int32)}, {}, "total_sequence_length"),
        ({"query": floats(1, 1, 33)}, {}, "query must have rank 3"),
        ({"value": floats(1, 1, 8)}, {}, "value must have shape"),
        ({"past_value": floats(1, 1, 3, 16)}, {}, "past_value must have shape"),
        ({"bias": floats(1, 1, 1, 4)}, {}, "attention_bias"),
        ({"head_sink": floats(3)}, {}, "head_sink"),
        ({"query_seqlens": np.array([2], np.int32)}, {}, "2 new tokens"),
        ({}, {"do_rotary": 1}, "cos_cache"),
        ({"cos": floats(4, 8), "sin": floats(4, 8)}, {"do_rotary": 1}, "cos"),
        ({"cos": floats(5, 16), "sin": floats(5, 16)}, {"do_rotary": 1}, "cos"),
    ],
)
def test_a_malformed_node_fails_as_it_does_in_the_runtime(change, attributes, message):
    feeds = decode_feeds() | change
    model = group_query_model(feeds, num_heads=2, kv_num_heads=1, **attributes)
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        run(session_of(model, plug_in=False), feeds)
    with pytest.raises(Exception, match=f"ONNXRuntimeError.*bandattn: .*{message}"):
        run(session_of(model), feeds)


@pytest.mark.parametrize(
    ("change", "attributes", "reason"),
    [
        ({}, {"sliding_window_cache": 1, "local_window_size": 4}, "it sets sliding_window_cache"),
        ({}, {"local_window_size": 2**40}, "its causal is 1 and its local_window_size"),
        ({}, {"qk_output": 1, "more_outputs": ["qk"]}, 'it has the further output "qk"'),
        ({"q_norm": floats(16), "k_norm": floats(16)}, {}, "it has the input q_norm_weight"),
        (
            dict.fromkeys(("past_key", "past_value"), np.ones((1, 1, 4, 8), np.uint8))
            | dict.fromkeys(("k_scale", "v_scale"), floats(1)),
            {"k_quant_type": "PER_TENSOR", "v_quant_type": "PER_TENSOR", "kv_cache_bit_width": 4},
            "its cache is not",
        ),
    ],
)
def test_what_is_left_to_the_runtime(change, attributes, reason):
    model = group_query_model(decode_feeds() | change, num_heads=2, kv_num_heads=1, **attributes)
    assert reason_left(model).startswith(reason)
