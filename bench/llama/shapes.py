"""Stand-ins for models that are too large to download: a few layers of each, with random weights.

Speed does not depend on the weights. The vocabulary is cut as the layers are, so that the output
layer keeps its share of the time, and a speedup is that of the whole model.
"""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from gguf import GGMLQuantizationType, GGUFWriter

from .programs import MODEL

Q4_0_BLOCK = np.dtype([("scale", "<f2"), ("codes", "u1", 16)])


class Shape(NamedTuple):
    title: str
    architecture: str
    layers: int
    width: int
    heads: int
    kv_heads: int
    head_size: int
    feed_forward: int
    vocabulary: int
    kept_layers: int = 2


# Three of Qwen3.5's four layers are a gated delta rule.
HYBRID, ATTENTION_INTERVAL = "qwen35", 4
DELTA_HEADS, DELTA_KEY_HEADS, DELTA_HEAD_SIZE, CONVOLUTION = 32, 16, 128, 4

SHAPES = {
    "llama-1b": Shape("Llama 3.2 1B", "llama", 16, 2048, 32, 8, 64, 8192, 128256),
    "qwen3-4b": Shape("Qwen3 4B", "qwen3", 36, 2560, 32, 8, 128, 9728, 151936),
    "qwen3.5-4b": Shape("Qwen3.5 4B", HYBRID, 32, 2560, 16, 4, 256, 9216, 248320, 4),
    "llama-8b": Shape("Llama 3.1 8B", "llama", 32, 4096, 32, 8, 128, 14336, 128256),
}


def _add_weights(writer: GGUFWriter, shape: Shape, vocabulary: int) -> None:
    rng = np.random.default_rng(0)

    def matrix(name: str, rows: int, columns: int) -> None:
        blocks = np.empty((rows, columns // 32), Q4_0_BLOCK)
        blocks["scale"] = rng.choice([-1, 1], blocks.shape) / (4.6 * columns**0.5)  # unit gain
        blocks["codes"] = rng.integers(0, 256, blocks["codes"].shape, np.uint8)
        writer.add_tensor(
            f"{name}.weight", blocks.view(np.uint8), raw_dtype=GGMLQuantizationType.Q4_0
        )

    def norm(name: str, size: int) -> None:
        writer.add_tensor(f"{name}.weight", np.ones(size, np.float32))

    def attention(layer: str) -> None:
        queries, keys = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
        gates = queries if shape.architecture == HYBRID else 0
        matrix(f"{layer}.attn_q", queries + gates, shape.width)
        matrix(f"{layer}.attn_k", keys, shape.width)
        matrix(f"{layer}.attn_v", keys, shape.width)
        matrix(f"{layer}.attn_output", shape.width, queries)
        if shape.architecture.startswith("qwen"):
            norm(f"{layer}.attn_q_norm", shape.head_size)
            norm(f"{layer}.attn_k_norm", shape.head_size)

    def delta_rule(layer: str) -> None:
        values = DELTA_HEADS * DELTA_HEAD_SIZE
        mixed = values + 2 * DELTA_KEY_HEADS * DELTA_HEAD_SIZE
        matrix(f"{layer}.attn_qkv", mixed, shape.width)
        matrix(f"{layer}.attn_gate", values, shape.width)
        matrix(f"{layer}.ssm_alpha", DELTA_HEADS, shape.width)
        matrix(f"{layer}.ssm_beta", DELTA_HEADS, shape.width)
        matrix(f"{layer}.ssm_out", shape.width, values)
        norm(f"{layer}.ssm_norm", DELTA_HEAD_SIZE)
        taps = rng.standard_normal((mixed, CONVOLUTION), np.float32) / 2
        writer.add_tensor(f"{layer}.ssm_conv1d.weight", taps)
        writer.add_tensor(f"{layer}.ssm_dt.bias", np.zeros(DELTA_HEADS, np.float32))
        writer.add_tensor(f"{layer}.ssm_a", np.full(DELTA_HEADS, -0.1, np.float32))

    matrix("token_embd", vocabulary, shape.width)
    matrix("output", vocabulary, shape.width)
    norm("output_norm", shape.width)
    for n in range(shape.kept_layers):
        layer, is_hybrid = f"blk.{n}", shape.architecture == HYBRID
        norm(f"{layer}.attn_norm", shape.width)
        (delta_rule if is_hybrid and (n + 1) % ATTENTION_INTERVAL else attention)(layer)
        norm(f"{layer}.{'post_attention_norm' if is_hybrid else 'ffn_norm'}", shape.width)
        matrix(f"{layer}.ffn_gate", shape.feed_forward, shape.width)
        matrix(f"{layer}.ffn_up", shape.feed_forward, shape.width)
        matrix(f"{layer}.ffn_down", shape.width, shape.feed_forward)


def _describe_hybrid(writer: GGUFWriter) -> None:
    writer.add_rope_dimension_count(64)
    writer.add_rope_dimension_sections([11, 11, 10, 0])
    writer.add_ssm_conv_kernel(CONVOLUTION)
    writer.add_ssm_inner_size(DELTA_HEADS * DELTA_HEAD_SIZE)
    writer.add_ssm_state_size(DELTA_HEAD_SIZE)
    writer.add_ssm_time_step_rank(DELTA_HEADS)
    writer.add_ssm_group_count(DELTA_KEY_HEADS)


def write_model(name: str) -> Path:
    shape, path = SHAPES[name], MODEL.with_name(f"{name}-layers.gguf")
    # ggml repacks whole groups of rows.
    vocabulary = shape.vocabulary * shape.kept_layers // shape.layers // 32 * 32
    writer = GGUFWriter(path, shape.architecture)
    writer.add_block_count(shape.kept_layers)
    writer.add_context_length(131072)
    writer.add_embedding_length(shape.width)
    writer.add_feed_forward_length(shape.feed_forward)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_key_length(shape.head_size)
    writer.add_value_length(shape.head_size)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(vocabulary)
    if shape.architecture == HYBRID:
        _describe_hybrid(writer)
    _add_weights(writer, shape, vocabulary)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
