"""Stand-ins for models that are too large to download: two layers of each, with random weights.

Speed does not depend on the weights. The vocabulary is cut as the layers are, so that the output
layer keeps its share of the time, and a speedup is that of the whole model.
"""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from gguf import GGMLQuantizationType, GGUFWriter

from .programs import MODEL

LAYERS = 2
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


SHAPES = {
    "llama-1b": Shape("Llama 3.2 1B", "llama", 16, 2048, 32, 8, 64, 8192, 128256),
    "qwen3-4b": Shape("Qwen3 4B", "qwen3", 36, 2560, 32, 8, 128, 9728, 151936),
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

    queries, keys = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
    matrix("token_embd", vocabulary, shape.width)
    matrix("output", vocabulary, shape.width)
    norm("output_norm", shape.width)
    for layer in (f"blk.{n}" for n in range(LAYERS)):
        norm(f"{layer}.attn_norm", shape.width)
        matrix(f"{layer}.attn_q", queries, shape.width)
        matrix(f"{layer}.attn_k", keys, shape.width)
        matrix(f"{layer}.attn_v", keys, shape.width)
        matrix(f"{layer}.attn_output", shape.width, queries)
        if shape.architecture == "qwen3":
            norm(f"{layer}.attn_q_norm", shape.head_size)
            norm(f"{layer}.attn_k_norm", shape.head_size)
        norm(f"{layer}.ffn_norm", shape.width)
        matrix(f"{layer}.ffn_gate", shape.feed_forward, shape.width)
        matrix(f"{layer}.ffn_up", shape.feed_forward, shape.width)
        matrix(f"{layer}.ffn_down", shape.width, shape.feed_forward)


def write_model(name: str) -> Path:
    shape, path = SHAPES[name], MODEL.with_name(f"{name}-layers.gguf")
    vocabulary = shape.vocabulary * LAYERS // shape.layers // 32 * 32  # ggml repacks whole groups
    writer = GGUFWriter(path, shape.architecture)
    writer.add_block_count(LAYERS)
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
    _add_weights(writer, shape, vocabulary)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
