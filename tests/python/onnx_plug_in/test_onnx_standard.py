"""The plug-in against the onnx package's node tests and its reference evaluator."""

import numpy as np
import onnx.backend.test.case.node.attention
import onnx.backend.test.case.node.tensorscatter
import pytest
from ml_dtypes import bfloat16
from onnx.backend.test.runner import Runner
from onnx.reference import ReferenceEvaluator

from bandattn.compat.onnxruntime import nodes_left, nodes_taken
from onnx import helper
from onnx_models import attention_model, model_of, run, session_of, type_of
from onnx_nodes import standard_node

# Importing a module generates its cases. An expanded one has other operators in place of the node.
CASES = [
    case for case in onnx.backend.test.case.node._NodeTestCases if "_expanded" not in case.name
]


def check_case(case, session):
    for inputs, wanted in case.data_sets:
        feeds = dict(zip((x.name for x in case.model.graph.input), inputs, strict=True))
        Runner.assert_similar_outputs(wanted, run(session, feeds), case.rtol, case.atol)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_node(case):
    session = session_of(case.model)
    assert len(nodes_taken(session)) == 1
    check_case(case, session)


def test_the_count_in_the_docs():
    assert len(CASES) == 96


@pytest.mark.parametrize("sq", [1, 2, 20])
@pytest.mark.parametrize("cache", ["none", "past", "nonpad"])
def test_random_nodes(cache, sq):
    """The evaluator gets the same numbers in float64, so that only our error counts."""
    for seed in range(60):
        feeds, outputs, opset, attributes = standard_node(seed, cache, sq)
        if cache == "past" and attributes["is_causal"] and sq == 1 < feeds["K"].shape[-2]:
            continue  # the runtime departs from the standard here, and the plug-in follows it
        session = session_of(attention_model(feeds, outputs, opset, **attributes))
        results = run(session, feeds)
        assert nodes_left(session) == []
        wide = {
            name: x if x.dtype in (bool, np.int64) else x.astype(float) for name, x in feeds.items()
        }
        everything = ["Y", "present_key", "present_value", "scores"]
        model = attention_model(
            wide, everything, opset, **{**attributes, "softmax_precision": None}
        )
        wanted = dict(zip(everything, ReferenceEvaluator(model).run(None, wide), strict=True))
        tolerances = {"float64": 1e-7, "float32": 2e-6, "float16": 2**-10, "bfloat16": 2**-7}
        allowed = tolerances[feeds["Q"].dtype.name]
        for name, result in zip(filter(None, outputs), results, strict=True):
            assert result.shape == wanted[name].shape
            np.testing.assert_allclose(
                result.astype(float),
                wanted[name],
                allowed,
                allowed,
                err_msg=f"{name} of seed {seed}",
            )


@pytest.mark.parametrize("dtype", [np.float32, bfloat16, np.int8, np.float64])
@pytest.mark.parametrize("mode", ["linear", "circular"])
def test_random_scatters(mode, dtype):
    rng = np.random.default_rng(0)
    for axis in (1, 2, 3, -1, -2, -3) * 3:
        shape = rng.integers(1, 6, 4)
        slots, fresh = shape[axis], shape.copy()
        fresh[axis] = rng.integers(0, slots + 1)
        end = 50 if mode == "circular" else slots - fresh[axis] + 1
        feeds = {
            "cache": rng.integers(0, 99, shape).astype(dtype),
            "update": rng.integers(0, 99, fresh).astype(dtype),
            "at": rng.integers(0, end, shape[0]),
        }
        node = helper.make_node("TensorScatter", list(feeds), ["out"], axis=axis, mode=mode)
        model = model_of([node], feeds, {"out": type_of(feeds["cache"])}, 24)
        session = session_of(model)
        assert nodes_taken(session) == [("TensorScatter", "")]
        np.testing.assert_array_equal(
            run(session, feeds), ReferenceEvaluator(model).run(None, feeds)
        )
