"""Unedited programs of each host give their own results under `bandattn run`, from our kernels."""

import json
import sys
from pathlib import Path

import gguf
import numpy as np
import onnx.parser
import pytest

from launching import agrees_with_stock, execute, under_run

BUILD = Path(__file__).parents[3] / "build"
ATTENTION = """
    <ir_version: 11, opset_import: ["": 23]>
    layer (float[1, 2, S, 8] x) => (float[1, 2, S, 8] y) {
        z = Attention <is_causal = 1> (x, x, x)
        y = Relu (z)
    }
"""
# As much of a decoder as genai needs: the logits are attention over embeddings.
DECODER = """
    <ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>
    decoder (int64[B, S] input_ids, int64[B, T] attention_mask,
             float[B, 1, P, 16] key, float[B, 1, P, 16] value)
        => (float[B, S, 16] logits, float[B, 1, T, 16] new_key, float[B, 1, T, 16] new_value)
        <int64[1] axis = {1}, int32 one = {1}> {
        x = Gather (table, input_ids)
        count = ReduceSum <keepdims = 0> (attention_mask, axis)
        length = Cast <to = 6> (count)
        last = Sub (length, one)
        total = ReduceMax <keepdims = 0> (length)
        logits, new_key, new_value = com.microsoft.GroupQueryAttention
            <num_heads = 1, kv_num_heads = 1> (x, x, x, key, value, last, total)
    }
"""


@pytest.fixture
def onnx_model(tmp_path):
    onnx.save(onnx.parser.parse_model(ATTENTION), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def test_pytorch():
    line = agrees_with_stock("with_pytorch.py")
    assert line.startswith("took 12 attention calls and left 1 to PyTorch (1: float64")
    assert line.endswith(" s")


def test_onnx_runtime(onnx_model):
    line = agrees_with_stock("with_onnx_runtime.py", onnx_model)
    assert line.startswith("took 6 attention calls and left 0 to ONNX Runtime; ours ran for")
    assert all(f"since it {why}" in line for why in ("saves its model", "chooses its devices"))


def test_genai(tmp_path):
    model = onnx.parser.parse_model(DECODER.replace("key", "key0").replace("value", "value0"))
    table = np.random.default_rng(0).standard_normal((16, 16), np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(table, "table"))
    onnx.save(model, tmp_path / "model.onnx")
    decoder = {
        "filename": "model.onnx",
        "session_options": {"provider_options": []},
        "inputs": {"past_key_names": "key%d", "past_value_names": "value%d"},
        "outputs": {"present_key_names": "new_key%d", "present_value_names": "new_value%d"},
        **dict.fromkeys(("head_size", "hidden_size"), 16),
        **dict.fromkeys(("num_attention_heads", "num_key_value_heads", "num_hidden_layers"), 1),
    }
    about = {"type": "llama", "context_length": 32, "vocab_size": 16, "eos_token_id": 0}
    config = {"model": {**about, "decoder": decoder}, "search": {"max_length": 32}}
    (tmp_path / "genai_config.json").write_text(json.dumps(config))
    line = agrees_with_stock("with_genai.py", tmp_path)
    assert line.startswith("took 10 attention calls and left 0 to ONNX Runtime; ours ran for")
    assert line.endswith(" s")


def write_gguf(path):
    rng, writer = np.random.default_rng(0), gguf.GGUFWriter(path, "llama")
    for name, value in {"block_count": 1, "context_length": 512, "head_count": 1}.items():
        getattr(writer, f"add_{name}")(value)
    writer.add_embedding_length(64)
    writer.add_feed_forward_length(64)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list([f"t{n}" for n in range(63)] + ["<0x0A>"])
    layer = [f"attn_{x}" for x in ("q", "k", "v", "output")]
    layer += [f"ffn_{x}" for x in ("gate", "up", "down")]
    for name in ["token_embd", *(f"blk.0.{name}" for name in layer)]:
        writer.add_tensor(f"{name}.weight", rng.standard_normal((64, 64), np.float32) / 8)
    for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"):
        writer.add_tensor(f"{name}.weight", np.ones(64, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()


@pytest.fixture
def llama(tmp_path):
    """A model, and the environment in which llama-cpp-python runs."""
    if not (package := BUILD / "llama-cpp-python/lib/python3.11/site-packages").exists():
        pytest.skip("llama-cpp-python needs micromamba")
    write_gguf(model := tmp_path / "model.gguf")
    return model, {"PYTHONPATH": package, "LLAMA_CPP_LIB_PATH": BUILD / "hosts/llama.cpp-6191/lib"}


def test_llama_cpp_pythons_saved_states_load_with_and_without_us(llama, tmp_path):
    model, where = llama
    start = f"import llama_cpp, pickle; m = llama_cpp.Llama({str(model)!r}, logits_all=True)\n"
    path = str(tmp_path / "state")
    save = start + f"m.eval([3, 4, 5]); pickle.dump(m.save_state(), open({path!r}, 'wb'))"
    load = (
        start + f"m.load_state(pickle.load(open({path!r}, 'rb'))); m.eval([6]); print(m.scores[3])"
    )
    execute(sys.executable, "-c", save, **where)
    wanted = execute(sys.executable, "-c", load, **where).stdout
    output, line = under_run(sys.executable, "-c", load, **where)
    assert output == wanted
    assert "turned off again" in line
    under_run(sys.executable, "-c", save, **where)
    assert execute(sys.executable, "-c", load, **where).stdout == wanted


@pytest.mark.parametrize(
    ("options", "start"),
    [
        ({}, "took 1 attention calls and left 0 to ggml; ours ran for"),
        (
            {"flash_attn": False},
            "warning: took 0 attention calls and left 0 to ggml. Attention ran",
        ),
    ],
)
def test_llama_cpp_python(options, start, llama):
    model, where = llama
    # Without flash attention, ggml rounds the queries and the weights to f16.
    line = agrees_with_stock(
        "with_llama_cpp.py", model, json.dumps(options), tolerance=5e-3, **where
    )
    assert line.startswith(start)


def test_one_line_counts_all_hosts(onnx_model):
    """The program imports bandattn first, whose own modules then import the hosts."""
    program = f"""
import bandattn.compat.sdpa, bandattn.compat.onnxruntime, onnxruntime, torch
x = torch.ones(1, 2, 4, 8)
for y in x, x, x.double():
    torch.nn.functional.scaled_dot_product_attention(y, y, y)
onnxruntime.InferenceSession({str(onnx_model)!r}).run(None, {{"x": x.numpy()}})
import sys
print("torch._dynamo" in sys.modules)
"""
    output, line = under_run(sys.executable, "-c", program)
    assert output == "False\n"  # it takes seconds to import
    assert line.startswith(
        "took 3 attention calls (2 from PyTorch, 1 from ONNX Runtime) and left 1 to PyTorch (1: "
    )
    assert ") and 0 to ONNX Runtime; ours ran for" in line


def test_a_node_that_onnx_runtime_keeps_is_named(tmp_path):
    onnx.save(
        onnx.parser.parse_model(ATTENTION.replace("8]", "2048]")), path := tmp_path / "m.onnx"
    )
    program = f"""
import numpy, onnxruntime
onnxruntime.InferenceSession({str(path)!r}).run(None, {{"x": numpy.ones((1, 2, 1, 2048), "f")}})
"""
    _, line = under_run(sys.executable, "-c", program)
    assert line.startswith("warning: took 0 attention calls and left 0 to ONNX Runtime. ")
    assert "kept Attention nodes: " in line
    assert "head size" in line
