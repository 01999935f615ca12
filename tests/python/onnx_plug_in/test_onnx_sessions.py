"""The plug-in under the runtime's session options, file formats and older releases."""

import os
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
from onnxruntime import ExecutionMode, ExecutionOrder, GraphOptimizationLevel

import onnx
from bandattn.compat.onnxruntime import enable, nodes_left, nodes_taken
from onnx import helper
from onnx_chains import FEEDS, PATTERNS, H, graph_of
from onnx_models import assert_agree, run, session_of

TAKEN = ["Attention", "MultiHeadAttention", "Softmax"]


@pytest.fixture(scope="module")
def model():
    """A chain, and beside it a node of two other kinds."""
    model, _ = graph_of(PATTERNS["BERT"], opset=23)
    microsoft = {"domain": "com.microsoft", "num_heads": H}
    inputs = ["x", "memory", "memory"]
    model.graph.node.extend(
        [
            helper.make_node("Attention", inputs, ["standard"], q_num_heads=H, kv_num_heads=H),
            helper.make_node("MultiHeadAttention", inputs, ["multi_head"], **microsoft),
        ]
    )
    for name in ("standard", "multi_head"):
        model.graph.output.append(helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None))
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return model


def check(session, model, taken=TAKEN):
    """With healthy inputs, and with a NaN, for which each node is handed back."""
    assert sorted(operator for operator, _ in nodes_taken(session)) == taken, nodes_left(session)
    feeds = {x.name: FEEDS[x.name].copy() for x in model.graph.input}
    stock, left = session_of(model, plug_in=False), nodes_left(session)
    for _ in range(2):  # the second run uses the first one's pattern of memory
        assert_agree(run(session, feeds), run(stock, feeds))
    assert nodes_left(session) == left
    feeds["x"][0, 0, 0] = np.nan
    for ours, theirs in zip(run(session, feeds), run(stock, feeds), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=2e-5)
    assert len(nodes_left(session)) == len(left) + len(taken)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("graph_optimization_level", x) for x in GraphOptimizationLevel.__members__.values()),
        ("execution_mode", ExecutionMode.ORT_PARALLEL),
        ("execution_order", ExecutionOrder.PRIORITY_BASED),
        ("enable_mem_pattern", False),
        ("enable_mem_reuse", False),
        ("enable_cpu_mem_arena", False),
        ("use_deterministic_compute", True),
        ("intra_op_num_threads", 1),
        ("intra_op_num_threads", 5),
        ("session.disable_prepacking", "1"),
        ("session.use_env_allocators", "1"),
        ("session.use_device_allocator_for_initializers", "1"),
        ("session.strict_shape_type_inference", "1"),
        ("session.dynamic_block_base", "4"),
    ],
)
def test_an_option(model, name, value):
    options = enable()
    if "." in name:
        options.add_session_config_entry(name, value)
    else:
        setattr(options, name, value)
    check(onnxruntime.InferenceSession(model.SerializeToString(), options), model)


@pytest.mark.filterwarnings("ignore:Specified 'providers'")
def test_a_list_of_providers_that_has_the_plug_in(model):
    providers = ["bandattn", "CPUExecutionProvider"]
    check(onnxruntime.InferenceSession(model.SerializeToString(), enable(), providers), model)


def test_a_list_of_providers_that_lacks_it_is_not_silent(model):
    with pytest.warns(UserWarning, match="will only use the providers"):
        onnxruntime.InferenceSession(model.SerializeToString(), enable(), ["CPUExecutionProvider"])


@pytest.mark.parametrize("file", ["saved.onnx", "saved.ort"])
@pytest.mark.parametrize("path_first", [True, False])
def test_saving_the_optimised_model(model, path_first, file, tmp_path):
    options = onnxruntime.SessionOptions() if path_first else enable()
    options.optimized_model_filepath = path = str(tmp_path / file)
    if path_first:
        enable(options)
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    assert nodes_left(session) == [("Softmax", "", "bandattn.written_out is 0")]
    check(session, model, TAKEN[:2])
    feeds = {x.name: FEEDS[x.name] for x in model.graph.input}
    stock = run(session_of(model, plug_in=False), feeds)
    for options in (None, enable()):
        assert_agree(run(onnxruntime.InferenceSession(path, options), feeds), stock)


def test_other_options_that_save_are_left_alone():
    enable()
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = "saved.onnx"
    assert options.optimized_model_filepath == "saved.onnx"
    with pytest.raises(RuntimeError, match="written_out"):
        options.get_session_config_entry("bandattn.written_out")


@pytest.mark.parametrize("level", ["ORT_DISABLE_ALL", "ORT_ENABLE_BASIC", "ORT_ENABLE_ALL"])
def test_an_ort_file(model, level, tmp_path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = getattr(GraphOptimizationLevel, level)
    options.optimized_model_filepath = path = str(tmp_path / "model.ort")
    onnxruntime.InferenceSession(model.SerializeToString(), options)
    session = onnxruntime.InferenceSession(path, enable())
    if level == "ORT_ENABLE_ALL":
        [(_, _, reason)] = nodes_left(session)
        assert reason.startswith("its scores come from a FusedMatMul node")
    check(session, model, TAKEN[:2] if level == "ORT_ENABLE_ALL" else TAKEN)


def test_compiling_a_model(model, tmp_path):
    onnxruntime.ModelCompiler(enable(), model.SerializeToString()).compile_to_file(
        str(path := tmp_path / "compiled.onnx")
    )
    check(onnxruntime.InferenceSession(path, enable()), model)


BRANCHES = """
import onnxruntime
from bandattn.compat.onnxruntime import nodes_left
from onnx_chains import branching
from onnx_models import assert_agree, run, session_of
assert onnxruntime.__version__ == "1.24.2"
model, feeds = branching("a finite mask", "plain")
session = session_of(model)
for feeds["which"] in (True, False):
    assert_agree(run(session, feeds), run(session_of(model, plug_in=False), feeds))
[(_, _, reason)] = nodes_left(session)
assert reason.startswith("before 1.24.4")
"""


@pytest.mark.slow
def test_attention_in_both_branches_on_an_older_runtime(request, tmp_path):
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-compile"]
    if subprocess.run([*pip, "--target", tmp_path, "onnxruntime==1.24.2"]).returncode:
        pytest.skip("ONNX Runtime 1.24.2 cannot be had")
    path = os.pathsep.join(map(str, (tmp_path, request.path.parent)))
    environment = os.environ | {"PYTHONPATH": path}
    subprocess.run([sys.executable, "-c", BRANCHES], env=environment, check=True)
