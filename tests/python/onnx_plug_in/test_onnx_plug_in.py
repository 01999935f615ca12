"""The plug-in in whole graphs: caches, and malformed or unsuited nodes."""

import numpy as np
import onnxruntime
import pytest
from ml_dtypes import bfloat16

from bandattn.compat import onnxruntime as plug_in
from bandattn.compat.onnxruntime import enable, nodes_taken
from definition import define
from onnx import TensorProto, helper
from onnx_models import attention_model, model_of, normal, run, session_of


def ramp(sq, sk):
    """A row that sees keys a..b gives (a + b) / 2 + 1."""
    values = np.arange(1, sk + 1, dtype=np.float32).reshape(1, 1, sk, 1)
    return {"Q": np.zeros((1, 1, sq, 1), np.float32), "K": values, "V": values}


def output_of(feeds, *arguments, **attributes):
    return (
        run(session_of(attention_model(feeds, *arguments, **attributes)), feeds)[-1]
        .flatten()
        .tolist()
    )


def test_the_position_of_a_single_causal_query():
    assert output_of(ramp(1, 4), is_causal=1) == [1]
    assert output_of(ramp(1, 8) | {"nonpad_kv_seqlen": np.array([4])}, is_causal=1) == [2.5]
    whole = ramp(1, 4)
    past = {"past_key": whole["K"][:, :, :2], "past_value": whole["V"][:, :, :2]}
    fresh = {name: whole[name][:, :, 2:] for name in "KV"}
    assert output_of(whole | past | fresh, opset=25, is_causal=1) == [2]


def test_a_mask_with_one_key_broadcasts_only_in_opset_23():
    feeds = ramp(1, 3) | {"attn_mask": np.ones((1, 1), bool)}
    assert (output_of(feeds, opset=23), output_of(feeds, opset=24)) == ([2], [1])


def test_the_product_comes_before_the_softcap():
    feeds = ramp(1, 2) | {"Q": np.full((1, 1, 1, 1), 5, np.float32)}
    assert output_of(feeds, ["Y", "", "", "scores"], softcap=1.0) == [5, 10]


@pytest.mark.parametrize("kind", ["i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f8"])
def test_a_mask_of_any_number_type_is_added(kind):
    feeds = ramp(1, 2) | {"attn_mask": np.array([[3, 2] if kind[0] == "u" else [-2, -3]], kind)}
    assert output_of(feeds) == pytest.approx([(np.e + 2) / (np.e + 1)])


@pytest.mark.parametrize("mode", ["linear", "circular"])
def test_decoding_with_an_external_cache_in_place(mode):
    """Unfilled slots hold NaN. Once a circular cache is full, it is a window of its own size."""
    slots, steps = (30, 20) if mode == "linear" else (6, 20)
    q, k, v = normal(2, 4, steps, 8), normal(2, 2, steps, 8), normal(2, 2, steps, 5)
    caches = {
        "keys": np.full((2, 2, slots, 8), np.nan, "f"),
        "values": np.full((2, 2, slots, 5), np.nan, "f"),
    }

    def feeds_at(t):
        fresh = {name: x[:, :, t : t + 1].copy() for name, x in zip("qkv", (q, k, v), strict=True)}
        return fresh | {"at": np.array([t, t]), "length": np.array([min(t + 1, slots)] * 2)}

    nodes = [
        helper.make_node("TensorScatter", ["keys", "k", "at"], ["new_keys"], mode=mode),
        helper.make_node("TensorScatter", ["values", "v", "at"], ["new_values"], mode=mode),
        helper.make_node(
            "Attention", ["q", "new_keys", "new_values", "", "", "", "length"], ["y"], is_causal=1
        ),
    ]
    outputs = dict.fromkeys(("y", "new_keys", "new_values"), TensorProto.FLOAT)
    session = session_of(model_of(nodes, caches | feeds_at(0), outputs, 24))
    assert len(nodes_taken(session)) == 3
    binding, rows = session.io_binding(), []
    binding.bind_output("y")
    for name, cache in caches.items():
        value = onnxruntime.OrtValue.ortvalue_from_numpy(cache)
        binding.bind_ortvalue_input(name, value)
        binding.bind_ortvalue_output(f"new_{name}", value)
    for t in range(steps):
        feeds = feeds_at(t)
        for name, x in feeds.items():
            binding.bind_cpu_input(name, x)
        session.run_with_iobinding(binding)
        rows.append(binding.get_outputs()[0].numpy().copy())
    wanted = define(*(x.swapaxes(1, 2) for x in (q, k, v)), window=slots)[0]
    np.testing.assert_allclose(np.concatenate(rows, 2).swapaxes(1, 2), wanted, atol=2e-6)


PAST = {"past_key": normal(1, 2, 3, 8), "past_value": normal(1, 2, 3, 8)}
FLAT = {"Q": normal(1, 5, 32), "K": normal(1, 6, 16), "V": normal(1, 6, 16)}


@pytest.mark.parametrize(
    ("change", "attributes", "message"),
    [
        (
            PAST | {"nonpad_kv_seqlen": np.array([2])},
            {"opset": 24},
            "past_key and nonpad_kv_seqlen are both",
        ),
        ({"past_key": PAST["past_key"]}, {"opset": 24}, "only one of past_key and past_value"),
        (
            PAST | {"past_value": normal(1, 2, 4, 8)},
            {},
            r"past_value must have shape .* \(1, 2, 3, 8\)",
        ),
        ({"Q": normal(1, 3, 5, 8)}, {}, "Q has 3 heads and K has 2"),
        ({"nonpad_kv_seqlen": np.array([7])}, {}, "nonpad_kv_seqlen is 7 for sequence 0"),
        ({"nonpad_kv_seqlen": np.array([-1])}, {}, "nonpad_kv_seqlen is -1"),
        ({"nonpad_kv_seqlen": np.array([1, 1])}, {}, "nonpad_kv_seqlen has 2 elements"),
        ({"K": normal(1, 2, 6, 7)}, {}, r"k has shape \(1, 6, 2, 7\)"),
        ({"V": normal(1, 2, 5, 8)}, {}, "K and V differ"),
        ({"V": FLAT["V"]}, {}, "V has rank 3"),
        ({"attn_mask": normal(5, 7)}, {}, "at most 6 keys"),
        ({"attn_mask": normal(4, 6)}, {}, "attn_mask has 4 on axis 0"),
        ({"Q": normal(2, 4, 5, 8)}, {}, "Q and K differ in their batch size"),
        ({}, {"is_causal": 2}, "is_causal is 2"),
        (FLAT, {}, "q_num_heads is 0"),
        (FLAT, {"q_num_heads": 5, "kv_num_heads": 1}, "q_num_heads is 5"),
        ({}, {"q_num_heads": 4}, "only with rank 3"),
        ({}, {"left_window_size": -2}, "left_window_size"),
        ({}, {"qk_matmul_output_mode": 4}, "qk_matmul_output_mode"),
        ({}, {"softmax_precision": 6}, "softmax_precision"),
        ({}, {"scale": np.inf}, "scale is inf"),
    ],
)
def test_a_malformed_node_names_its_fault(change, attributes, message):
    """In bf16, which the runtime lacks. In f32 it finds a meaning for some of these."""
    feeds = {"Q": normal(1, 4, 5, 8), "K": normal(1, 2, 6, 8), "V": normal(1, 2, 6, 8)} | change
    feeds = {name: x.astype(bfloat16) if x.dtype == "f" else x for name, x in feeds.items()}
    with pytest.raises(Exception, match=f"(?s)ONNXRuntimeError.*{message}"):
        run(session_of(attention_model(feeds, **attributes)), feeds)


@pytest.mark.parametrize(
    ("change", "attributes", "message"),
    [
        ({"at": np.array([4])}, {}, "write_indices is 4 for sequence 0"),
        ({"at": np.array([-1])}, {"mode": "circular"}, "write_indices is -1"),
        ({"at": np.array([0, 0])}, {}, "write_indices has 2 elements"),
        ({"update": normal(1, 6, 3)}, {"mode": "circular"}, "update has 6 on axis 1"),
        ({"update": normal(1, 2, 4)}, {}, "update has 4 on axis 2"),
        ({}, {"axis": 0}, "axis is 0"),
        ({}, {"mode": "ring"}, 'mode is "ring"'),
    ],
)
def test_a_malformed_scatter_names_its_fault(change, attributes, message):
    feeds = {"cache": normal(1, 5, 3), "update": normal(1, 2, 3), "at": np.array([0])} | change
    node = helper.make_node("TensorScatter", list(feeds), ["out"], **attributes)
    with pytest.raises(Exception, match=f"(?s)ONNXRuntimeError.*{message}"):
        run(session_of(model_of([node], feeds, {"out": TensorProto.FLOAT}, 24)), feeds)


def test_a_node_in_a_branch():
    feeds = ramp(1, 4) | {"condition": np.array(True)}
    branches = {
        f"{name}_branch": helper.make_graph(
            [helper.make_node("Attention", list("QKV"), [name], is_causal=causal)],
            name,
            [],
            [helper.make_tensor_value_info(name, TensorProto.FLOAT, None)],
        )
        for name, causal in (("then", 1), ("else", 0))
    }
    node = helper.make_node("If", ["condition"], ["Y"], **branches)
    session = session_of(model_of([node], feeds, {"Y": TensorProto.FLOAT}, 25))
    assert len(nodes_taken(session)) == 2
    assert [run(session, feeds | {"condition": np.array(x)})[0].item() for x in (True, False)] == [
        1,
        2.5,
    ]


def test_what_it_cannot_run_is_left_to_the_runtime():
    wide = {name: normal(1, 2, 1025) for name in "QKV"}
    model = attention_model(wide, opset=23, q_num_heads=1, kv_num_heads=1)
    for x in model.graph.input:
        x.CopyFrom(
            helper.make_tensor_value_info(x.name, TensorProto.FLOAT, ["batch", "tokens", 1025])
        )
    assert nodes_taken(session_of(model)) == []
    np.testing.assert_array_equal(
        run(session_of(model), wide), run(session_of(model, plug_in=False), wide)
    )


def test_enabling_twice_and_not_at_all():
    model = attention_model(ramp(1, 4), opset=23).SerializeToString()
    assert nodes_taken(onnxruntime.InferenceSession(model, enable(enable()))) == [
        ("Attention", "layer")
    ]
    assert nodes_taken(onnxruntime.InferenceSession(model)) == []


def test_a_build_without_it_says_so(monkeypatch, tmp_path):
    monkeypatch.setattr(plug_in._core, "__file__", str(tmp_path / "_core.so"))
    monkeypatch.setattr(plug_in, "_devices", list)
    with pytest.raises(RuntimeError, match="is missing"):
        enable()
