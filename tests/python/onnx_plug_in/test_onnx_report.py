"""The plug-in says what it took and what it left."""

import numpy as np
import onnx.parser
import onnxruntime
import pytest

from bandattn.compat.onnxruntime import enable, nodes_left, nodes_taken
from onnx_models import session_of

HEADER = """
    <ir_version: 10, opset_import: ["": 18, "com.microsoft": 1, "own": 1]>
    model (float[1, 4, 8] x) => (float[1, 4, 8] y)"""
ATTENTION = """
    kt = Transpose <perm = [0, 2, 1]> (x)
    s = MatMul (x, kt)
    [softmax] p = Softmax <axis = -1> (s)
    y = MatMul (p, x)"""


def warnings_of(capfd, body, functions=""):
    """Those of making a session, and those of running it twice."""
    options = enable()
    options.log_severity_level = 2
    model = onnx.parser.parse_model(f"{HEADER} {{ {body} }} {functions}")
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    at_creation = capfd.readouterr().err
    for _ in range(2):
        session.run(None, {"x": np.ones((1, 4, 8), np.float32)})
    texts = at_creation, capfd.readouterr().err
    return [[line for line in text.splitlines() if "bandattn took" in line] for text in texts]


def test_a_session_that_took_attention_is_silent(capfd):
    assert warnings_of(capfd, ATTENTION) == [[], []]


def test_a_model_without_attention_warns_once(capfd):
    [warning], later = warnings_of(capfd, "y = Softmax (x)")
    assert "took no attention node: it found none in this model" in warning
    assert later == []


def test_the_warning_gives_the_first_reason(capfd):
    [warning], _ = warnings_of(capfd, ATTENTION.replace("-1", "1"))
    assert 'the Softmax node "softmax": its axis is not known to be the last' in warning


def function_of(body):
    return f'<domain: "own", opset_import: ["": 18]> layer (x) => (y) {{ {body} }}'


def test_attention_inside_a_function_is_found(capfd):
    assert warnings_of(capfd, "y = own.layer (x)", function_of(ATTENTION)) == [[], []]


def test_a_node_that_is_offered_twice_is_listed_once():
    """The runtime has no kernel for Mish, and offers the graph again after it has expanded it."""
    body = "[mha] a = com.microsoft.MultiHeadAttention <num_heads = 2> (x, x, x)\ny = Mish (a)"
    session = session_of(onnx.parser.parse_model(f"{HEADER} {{ {body} }}"))
    assert (nodes_taken(session), nodes_left(session)) == ([("MultiHeadAttention", "mha")], [])


def test_a_node_that_is_handed_back_warns_once(capfd):
    options = enable()
    options.log_severity_level = 2
    model = onnx.parser.parse_model(f"{HEADER} {{ {ATTENTION} }}")
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    for number in (1, np.nan, np.nan, 1):
        [y] = session.run(None, {"x": np.full((1, 4, 8), number, np.float32)})
        np.testing.assert_array_equal(y, number)
    assert capfd.readouterr().err.count('handed a call of the Softmax node "softmax" back') == 1
    assert nodes_taken(session) == [("Softmax", "softmax")]
    assert nodes_left(session) == [
        ("Softmax", "softmax", "a call was handed back: a score is huge or not finite")
    ]


def test_a_function_without_attention_warns_once(capfd):
    at_creation, later = warnings_of(capfd, "y = own.layer (x)", function_of("y = Neg (x)"))
    assert len(at_creation + later) == 1


def test_each_node_that_was_left_is_listed():
    body = """
        [taken] a = com.microsoft.MultiHeadAttention <num_heads = 2> (x, x, x)
        w = Constant <value = float[8, 3] {ONES}> ()
        bias = Constant <value = float[3] {0, 0, 0}> ()
        [whole] b = com.microsoft.Attention <num_heads = 1> (a, w, bias)
        [other] y = com.microsoft.DecoderMaskedMultiHeadAttention <num_heads = 1> (b, b, b)"""
    body = body.replace("ONES", ", ".join("1" * 24))
    session = session_of(onnx.parser.parse_model(f"{HEADER} {{ {body} }}"))
    assert nodes_taken(session) == [("MultiHeadAttention", "taken")]
    assert nodes_left(session) == [
        (
            "Attention",
            "whole",
            "it holds a projection; optimise with use_multi_head_attention instead",
        ),
        (
            "DecoderMaskedMultiHeadAttention",
            "other",
            "there is no kernel here for this operator, or this version of it",
        ),
    ]


def test_a_session_without_the_plug_in_has_no_list():
    session = session_of(onnx.parser.parse_model(f"{HEADER} {{ {ATTENTION} }}"), plug_in=False)
    with pytest.raises(ValueError, match=r"make it with enable\(\)"):
        nodes_left(session)


def test_a_malformed_switch_is_refused():
    options = enable()
    options.add_session_config_entry("bandattn.written_out", "yes")
    model = onnx.parser.parse_model(f"{HEADER} {{ {ATTENTION} }}").SerializeToString()
    with pytest.raises(Exception, match="written_out must be 0 or 1"):
        onnxruntime.InferenceSession(model, options, enable_fallback=0)
