"""Memory is linear in the lengths, and the time to load is linear in the size of the graph."""

import re
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

from bandattn.compat.onnxruntime import enable, nodes_left, nodes_taken
from onnx_chains import LOWEST, PATTERNS, PRODUCT, REST, graph_of
from onnx_models import assert_agree, attention_model, normal, run, session_of
from onnx_nodes import multi_head_model


def causal_node(tokens):
    feeds = dict.fromkeys("QKV", normal(1, 1, tokens, 4))
    return attention_model(feeds, is_causal=1), feeds


def causal_node_with_left_padding(tokens):
    feeds = dict.fromkeys(("query", "key", "value"), normal(1, tokens, 4))
    feeds["mask"] = (np.arange(tokens)[None] >= 5).astype(np.int32)
    attributes = {"num_heads": 1, "unidirectional": 1, "mask_filter_value": float(LOWEST)}
    return multi_head_model(feeds, **attributes), feeds


def masks_of_queries_and_of_keys(tokens):
    feeds = dict.fromkeys("qkv", normal(1, 1, tokens, 4))
    feeds |= {"keep": normal(tokens, 1) < 2, "padding": normal(tokens)}
    return graph_of(PATTERNS["GPT-2"], feeds)


def a_mask_between_reshapes(tokens):
    """It is shared by the heads, which lie in the batch."""
    tokens //= 4
    feeds = dict.fromkeys("qkv", normal(16, 1, tokens, 4))
    feeds |= {"between": np.array([2, 8, tokens, tokens]), "after": np.array([16, 1, tokens, -1])}
    feeds["mask"] = np.where(normal(2, 1, 1, tokens) < 1, 0, LOWEST).astype(np.float32)
    feeds["keep"] = np.tri(tokens, dtype=bool)
    text = """a = Reshape (s, between)
        b = Add (a, mask)
        c = Where (keep, b, lowest)
        m = Reshape (c, after)"""
    return graph_of(PRODUCT + text + REST, feeds)


def peak_bytes():
    return 1024 * int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def extra_bytes(make, tokens):
    model, feeds = make(tokens)
    session = session_of(model)
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before = peak_bytes()
    assert np.isfinite(session.run(None, feeds)[0]).all()
    assert (len(nodes_taken(session)), nodes_left(session)) == (1, [])
    return peak_bytes() - before


@pytest.mark.parametrize(
    "make",
    [
        causal_node,
        causal_node_with_left_padding,
        masks_of_queries_and_of_keys,
        a_mask_between_reshapes,
    ],
)
def test_a_long_prefill_takes_little_memory(make):
    """Its scores would take 550 MiB."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        assert pool.submit(extra_bytes, make, 12_000).result() < 32 << 20


def many_chains(count):
    lines = (
        f"kt{n} = Transpose <perm = [1, 0]> (y{n})\ns{n} = MatMul (y{n}, kt{n})\n"
        f"p{n} = Softmax <axis = -1> (s{n})\ny{n + 1} = MatMul (p{n}, v)"
        for n in range(count)
    )
    return graph_of("\n".join(lines), dict.fromkeys(("y0", "v"), normal(3, 8)), [f"y{count}"])


def test_only_so_many_chains_are_fused(capfd):
    model, feeds = many_chains(260)
    options = enable()
    options.log_severity_level = 2
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    limit = "only the first 256 chains of a graph are fused"
    assert capfd.readouterr().err.count(limit) == 1
    assert len(nodes_taken(session)) == 256
    assert [reason for _, _, reason in nodes_left(session)] == [limit] * 4
    assert_agree(run(session, feeds), run(session_of(model, plug_in=False), feeds))
