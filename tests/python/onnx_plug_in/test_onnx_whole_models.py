"""Models as exporters, the hub, the runtime's optimiser and genai's builder make them."""

import json
import subprocess
import sys

import numpy as np
import onnxruntime
import onnxruntime_genai
import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download, snapshot_download
from onnxruntime.transformers.fusion_options import FusionOptions
from onnxruntime.transformers.optimizer import optimize_model

import onnx
from bandattn.compat.onnxruntime import enable, enable_genai, library_path, nodes_left, nodes_taken
from onnx_models import assert_agree, assert_same, session_of

SIZES = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4}
SIZES |= {"intermediate_size": 64}
WHISPER = {"d_model": 64, "num_mel_bins": 8, "max_source_positions": 10, "pad_token_id": 0}
for side in ("encoder", "decoder"):
    WHISPER |= {f"{side}_layers": 1, f"{side}_attention_heads": 4, f"{side}_ffn_dim": 64}
TEXT = ["input_ids", "attention_mask"]
FAMILIES = {
    "bert": (SIZES, TEXT),
    "vit": (SIZES | {"image_size": 32, "patch_size": 8}, ["pixel_values"]),
    "gpt2": (SIZES, TEXT),
    "llama": (SIZES | {"num_key_value_heads": 2}, TEXT),
    "whisper": (WHISPER, ["input_features", "decoder_input_ids"]),
}


def inputs_of(batch, tokens):
    """One sequence is padded on the left, and one on the right."""
    ids, mask = torch.randint(99, (batch, tokens)), torch.ones(batch, tokens, dtype=torch.long)
    mask[0, :2] = mask[1, -2:] = 0
    return {
        "input_ids": ids,
        "attention_mask": mask,
        "decoder_input_ids": ids,
        "pixel_values": torch.randn(batch, 3, 32, 32),
        "input_features": torch.randn(batch, 8, 20),
    }


class Positional(torch.nn.Module):
    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs):
        return self.model(**dict(zip(self.names, inputs, strict=True)))[0]


def check_model(path, feeds, taken, tolerance=None):
    ours, stock = (onnxruntime.InferenceSession(path, options) for options in (enable(), None))
    assert [operator for operator, _ in nodes_taken(ours)] == taken
    assert_agree(ours.run(None, feeds), stock.run(None, feeds), tolerance)
    assert nodes_left(ours) == []


# The newer exporter takes far longer, so it gets the forms that the older one does not write. The
# older one cannot export Whisper.
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("family", "attention", "dynamo"),
    [
        *(
            (family, attention, False)
            for family in ("bert", "vit", "gpt2", "llama")
            for attention in ("eager", "sdpa")
        ),
        ("llama", "sdpa", True),
        ("whisper", "eager", True),
    ],
)
def test_an_export_of_torch(family, attention, dynamo, tmp_path):
    sizes, names = FAMILIES[family]
    config = transformers.AutoConfig.for_model(family, vocab_size=99, use_cache=False, **sizes)
    model = transformers.AutoModel.from_config(config, attn_implementation=attention)
    example = tuple(inputs_of(2, 7)[name] for name in names)
    axes = [{0: "batch", 1: "tokens"} if x.dim() == 2 else {0: "batch"} for x in example]
    free = {"dynamic_axes": dict(zip(names, axes, strict=True)), "opset_version": 14}
    if dynamo:
        free = {"dynamic_shapes": (tuple(axes),), "opset_version": 18}
    path = tmp_path / "model.onnx"
    torch.onnx.export(
        Positional(model, names).eval(), example, path, input_names=names, dynamo=dynamo, **free
    )
    feeds = {name: x.numpy() for name, x in inputs_of(3, 40).items() if name in names}
    check_model(path, feeds, ["Softmax"] * (3 if family == "whisper" else 1))


class SelfAttention(torch.nn.MultiheadAttention):
    def forward(self, x):
        return super().forward(x, x, x, need_weights=False)[0]


@pytest.mark.filterwarnings("ignore")
def test_an_export_with_one_wide_head(tmp_path):
    path, x = tmp_path / "model.onnx", torch.randn(2, 5, 1280)
    free = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}, "dynamo": False}
    torch.onnx.export(SelfAttention(1280, 1, batch_first=True).eval(), (x,), path, **free)
    assert "head size 1280" in assert_same(onnx.load(path), {"x": x.numpy()})


def fetched(download, name, *arguments, **options):
    try:
        return download(name, *arguments, **options)
    except OSError as error:
        pytest.skip(f"{name} cannot be had: {error}")


@pytest.mark.parametrize(
    ("file", "operator"), [("as published", "Softmax"), ("optimised", "MultiHeadAttention")]
)
def test_mini_lm(file, operator, tmp_path):
    name = "Xenova/all-MiniLM-L6-v2"
    path = fetched(hf_hub_download, name, "onnx/model.onnx")
    if file == "optimised":
        fusion = FusionOptions("bert")
        fusion.use_multi_head_attention = True
        optimize_model(path, optimization_options=fusion).save_model_to_file(
            str(path := tmp_path / "model.onnx")
        )
    texts = ["Short.", "A sentence that runs on for a good deal longer than the first one does."]
    tokenizer = fetched(transformers.AutoTokenizer.from_pretrained, name)
    feeds = dict(tokenizer(texts, padding=True, return_tensors="np"))
    check_model(path, feeds, [operator] * 6, tolerance=1e-4)  # rounding adds up over six layers


def exported(model, inputs):
    program = torch.onnx.export(model.eval(), kwargs=inputs, opset_version=23, verbose=False)
    session = session_of(program.model_proto)
    assert len(nodes_taken(session)) == model.config.num_hidden_layers
    outputs = session.run(None, {x.name: inputs[x.name].numpy() for x in session.get_inputs()})
    assert nodes_left(session) == []
    return outputs[0]


@torch.no_grad()
def test_a_pretrained_model_exported_by_torch():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    try:
        model = transformers.AutoModel.from_pretrained(name, attn_implementation="sdpa")
    except OSError as error:
        pytest.skip(f"{name} cannot be had: {error}")
    texts = ["Short.", "A sentence that runs on for a good deal longer than the first one does."]
    inputs = dict(
        transformers.AutoTokenizer.from_pretrained(name)(texts, padding=True, return_tensors="pt")
    )
    np.testing.assert_allclose(
        exported(model, inputs), model(**inputs).last_hidden_state, atol=1e-4
    )


def greedy_tokens(config, prompts):
    model = onnxruntime_genai.Model(config)
    tokens = onnxruntime_genai.Tokenizer(model).encode_batch(prompts)
    params = onnxruntime_genai.GeneratorParams(model)
    params.set_search_options(max_length=40, batch_size=len(prompts))
    generator = onnxruntime_genai.Generator(model, params)
    generator.append_tokens(tokens)
    while not generator.is_done():
        generator.generate_next_token()
    return [generator.get_sequence(n).tolist() for n in range(len(prompts))]


def test_smol_lm_under_genai(tmp_path, capfd):
    files = ["*.json", "*.txt", "model.safetensors"]
    source = fetched(snapshot_download, "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=files)
    builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-p", "fp32", "-e", "cpu"]
    builder += ["-i", source, "-o", tmp_path, "-c", tmp_path / "cache"]
    subprocess.run([*builder, "--extra_options", "hf_token=false"], check=True)
    enable()  # so that the process has the plug-in in two copies of the runtime
    ours = enable_genai(onnxruntime_genai.Config(str(tmp_path)))
    ours.overlay(json.dumps({"model": {"decoder": {"session_options": {"log_severity_level": 1}}}}))
    prompts = ["The capital of France is", "Once upon a time, in a village by the sea, there"]
    tokens = greedy_tokens(ours, prompts)
    log = capfd.readouterr().err
    assert log.count("bandattn takes the GroupQueryAttention node") == 30
    assert "bandattn handed" not in log
    assert tokens == greedy_tokens(onnxruntime_genai.Config(str(tmp_path)), prompts)
    assert len(np.unique(tokens[0])) > 10
    (tmp_path / "model.onnx.data").unlink()  # half a gigabyte, which pytest would keep


def test_one_loaded_plug_in_refuses_a_second_runtime():
    enable()
    with pytest.raises(RuntimeError, match="another copy of ONNX Runtime"):
        onnxruntime_genai.register_execution_provider_library("twice", str(library_path()))
