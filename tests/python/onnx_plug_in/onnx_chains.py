"""Attention that is written out, in the forms that exporters give it."""

import numpy as np
import onnx.parser

from onnx import helper, numpy_helper
from onnx_models import model_of, normal

LOWEST = np.finfo(np.float32).min
B, H, S, T, D = 2, 4, 37, 150, 16
CONSTANTS = {
    "zero": np.float32(0),
    "half": np.float32(0.5),
    "four": np.float32(4),
    "lowest": LOWEST,
    "low": np.float32(-1e4),
    "split": [0, 0, -1, D],
    "axis_2": [2],
    "groups": [B, H // 2, 2, T, D],
    "all_heads": [B, H, T, D],
    "flat": [B * H, -1, D],
    "scores_4d": [B, H, S, T],
    "scores_3d": [B * H, S, T],
    "turned": [B, H, D, T],
    "last": [-1],
    "end": [2**62],
    "nearly_lowest": np.float32(-3e38),
}


def visible():
    """Causal, and padded on the left so far that the second sequence's first rows see no key."""
    causal = np.arange(T) <= np.arange(T - S, T)[:, None]
    return causal & (np.arange(T) >= np.array([0, T - S + 3])[:, None, None, None])


FEEDS = {
    "x": normal(B, S, H * D),
    "memory": normal(B, T, H * D),
    "q": normal(B, H, S, D),
    "k": normal(B, H, T, D),
    "v": normal(B, H, T, D + 8),
    "k2": normal(B, H // 2, T, D),
    "v2": normal(B, H // 2, T, D)[::-1],
    "k1": normal(B, 1, T, D),
    "q5": normal(3, B, H, S, D),
    "q2": normal(S, D),
    "k_2d": normal(T, D),
    "keep": visible(),
    "hide": ~visible(),
    "mask": np.where(visible(), 0, LOWEST).astype(np.float32),
    "infinite": np.where(visible(), 0, -np.inf).astype(np.float32),
    "padding": np.where(visible()[:, :, -1:], 0, -1e4).astype(np.float32),
    "bias": normal(H, S, T),
    "turned_k": normal(B, H, D, T),
}
KT = "kt = Transpose <perm = [0, 1, 3, 2]> (k)\n"
PRODUCT = KT + "s = MatMul (q, kt)\n"
REST = "\np = Softmax <axis = -1> (m)\ny = MatMul (p, v)"

PATTERNS = {
    "plain": PRODUCT + "m = Mul (half, s)" + REST,
    "BERT": """
        qs = Reshape (x, split)
        ks = Reshape (memory, split)
        qt = Transpose <perm = [0, 2, 1, 3]> (qs)
        kt = Transpose <perm = [0, 2, 3, 1]> (ks)
        vt = Transpose <perm = [0, 2, 1, 3]> (ks)
        s = MatMul (qt, kt)
        scaled = Div (s, four)
        m = Add (scaled, padding)
        p = Softmax <axis = 3> (m)
        o = MatMul (p, vt)
        y = Transpose <perm = [0, 2, 1, 3]> (o)""",
    "a finite mask": PRODUCT + "m = Add (mask, s)" + REST,
    "a bias for each head": PRODUCT + "m = Add (s, bias)" + REST,
    "a bias and a mask": PRODUCT + "b = Add (s, bias)\nm = Add (b, mask)" + REST,
    "GPT-2": PRODUCT + "w = Where (keep, s, lowest)\nm = Add (w, padding)" + REST,
    "masked_fill": PRODUCT + "m = Where (hide, lowest, s)" + REST,
    "a clamp": PRODUCT + "a = Add (s, infinite)\nm = Max (a, lowest)" + REST,
    "SDPA with a computed scale": """
        shape = Shape (q)
        dim = Slice (shape, last, end)
        real = Cast <to = 1> (dim)
        root = Sqrt (real)
        scale = Div (half, root)
        flat_k = Reshape (k, flat)
        flat_kt = Transpose <perm = [0, 2, 1]> (flat_k)
        kt = Reshape (flat_kt, turned)
        scaled_q = Mul (q, four)
        scaled_k = Mul (kt, scale)
        s = MatMul (scaled_q, scaled_k)
        m = Add (s, infinite)
        p = Softmax <axis = -1> (m)
        nan = IsNaN (p)
        safe = Where (nan, zero, p)
        y = MatMul (safe, v)""",
    "repeated KV heads": """
        ku = Unsqueeze (k2, axis_2)
        vu = Unsqueeze (v2, axis_2)
        ke = Expand (ku, groups)
        ve = Expand (vu, groups)
        kr = Reshape (ke, all_heads)
        vr = Reshape (ve, all_heads)
        kt = Transpose <perm = [0, 1, 3, 2]> (kr)
        s = MatMul (q, kt)
        m = Add (s, mask)
        p = Softmax <axis = -1> (m)
        y = MatMul (p, vr)""",
    "only the keys repeated": """
        ku = Unsqueeze (k2, axis_2)
        ke = Expand (ku, groups)
        kr = Reshape (ke, all_heads)
        kt = Transpose <perm = [0, 1, 3, 2]> (kr)
        m = MatMul (q, kt)"""
    + REST,
    "broadcast keys": "kt = Transpose <perm = [0, 1, 3, 2]> (k1)\nm = MatMul (q, kt)" + REST,
    "heads in the batch": """
        qs = Reshape (x, split)
        qt = Transpose <perm = [0, 2, 1, 3]> (qs)
        qf = Reshape (qt, flat)
        kf = Reshape (k, flat)
        kt = Transpose <perm = [0, 2, 1]> (kf)
        s = MatMul (qf, kt)
        s4 = Reshape (s, scores_4d)
        m4 = Add (s4, mask)
        m = Reshape (m4, scores_3d)
        p = Softmax <axis = -1> (m)
        y = MatMul (p, kf)""",
    "rank 5": KT + "s = MatMul (q5, kt)\nm = Add (s, mask)" + REST,
    "a mask that widens the scores": """
        kt = Transpose <perm = [1, 0]> (k_2d)
        s = MatMul (q2, kt)
        m = Add (s, mask)
        p = Softmax <axis = -1> (m)
        y = MatMul (p, k_2d)""",
}


def graph_of(text, feeds=FEEDS, outputs=("y",), opset=18):
    """The model, and the feeds that it uses. Only their ranks are declared."""
    nodes = [onnx.parser.parse_node(line) for line in text.strip().splitlines()]
    used = {name for node in nodes for name in node.input}
    feeds = {name: x for name, x in feeds.items() if name in used}
    dtype = next(x.dtype for x in feeds.values() if x.dtype.kind == "f")
    types = dict.fromkeys(outputs, helper.np_dtype_to_tensor_dtype(dtype))
    model = model_of(nodes, feeds, types, opset)
    for given, x in zip(model.graph.input, feeds.values(), strict=True):
        given.type.tensor_type.shape.SetInParent()
        for _ in x.shape:
            given.type.tensor_type.shape.dim.add()
    model.graph.initializer.extend(
        numpy_helper.from_array(np.array(x), name) for name, x in CONSTANTS.items() if name in used
    )
    return model, feeds


def branching(then, otherwise):
    """An If with one of the patterns in each branch, which use the same names."""
    branches = {}
    for side, name in (("then", then), ("else", otherwise)):
        graph = branches[f"{side}_branch"] = graph_of(PATTERNS[name])[0].graph
        del graph.input[:]
    feeds = {name: FEEDS[name] for name in ("q", "k", "v", "mask")} | {"which": np.array(True)}
    node = helper.make_node("If", ["which"], ["result"], **branches)
    return model_of([node], feeds, {"result": onnx.TensorProto.FLOAT}, 18), feeds
