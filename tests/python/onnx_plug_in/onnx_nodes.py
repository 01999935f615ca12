"""Seeded, well-formed nodes of each operator that the plug-in takes."""

import numpy as np
from ml_dtypes import bfloat16

from onnx_models import microsoft_model


class RandomNode:
    def __init__(self, seed, dtype):
        self.rng, self.dtype = np.random.default_rng(seed), dtype

    def normal(self, *shape):
        return self.rng.standard_normal(shape).astype(self.dtype)

    def chance(self, p=0.4):
        return self.rng.random() < p


def standard_node(seed, cache, sq):
    """The feeds, outputs, opset and attributes of an Attention node."""
    rng = np.random.default_rng([seed, sq, len(cache)])

    def pick(*values):
        return values[rng.integers(len(values))]

    opset = pick(24, 25, 25) if cache == "nonpad" else pick(23, 24, 25, 25)
    dtype = pick(np.float32, np.float32, np.float64, np.float16, bfloat16)
    v_dtype = pick(dtype, dtype, np.float32)
    batch, kv_heads, dim, v_dim = pick(1, 3), pick(1, 2), pick(3, 16), pick(5, 16)
    heads, sk, past = (
        kv_heads * pick(1, 3),
        pick(sq, 7, 150),
        pick(0, 1, 9, 1100) * (cache == "past"),
    )
    total = past + sk

    def normal(dtype, *shape):
        return rng.standard_normal(shape).astype(dtype)

    feeds = {
        "Q": normal(dtype, batch, heads, sq, dim),
        "K": normal(dtype, batch, kv_heads, sk, dim),
        "V": normal(v_dtype, batch, kv_heads, sk, v_dim),
    }
    attributes = {
        "is_causal": pick(0, 1, 1),
        "scale": pick(None, 0.25),
        "softcap": pick(None, None, 1.5),
        "softmax_precision": pick(None, None, 1, 11),
    }
    if pick(True, False):
        feeds = {name: x.swapaxes(1, 2).reshape(batch, x.shape[2], -1) for name, x in feeds.items()}
        attributes |= {"q_num_heads": heads, "kv_num_heads": kv_heads}
    if opset == 25:
        attributes |= {"left_window_size": pick(-1, 0, 4), "right_window_size": pick(-1, 0, 2)}
    if pick(True, False):
        shape = (
            pick(1, batch),
            pick(1, heads),
            sq,
            total if opset == 23 else pick(total, total, 1, (total + 1) // 2),
        )
        feeds["attn_mask"] = pick(normal(dtype, *shape), rng.random(shape) < 0.7)[
            (0,) * pick(0, 1, 2)
        ]
    if cache == "past":
        feeds |= {
            "past_key": normal(dtype, batch, kv_heads, past, dim),
            "past_value": normal(v_dtype, batch, kv_heads, past, v_dim),
        }
    if cache == "nonpad":
        feeds["nonpad_kv_seqlen"] = rng.integers(0, total + 1, batch)
    present = cache != "nonpad" and pick(True, False)
    outputs = ["Y", *(["present_key", "present_value"] if present else ["", ""])]
    if pick(True, False):
        # In mode 0 the evaluator applies the softcap, which the specification does not.
        attributes["qk_matmul_output_mode"] = (
            pick(1, 2, 3) if attributes["softcap"] else pick(0, 1, 2, 3)
        )
        outputs.append("scores")
    elif not outputs[1]:
        outputs = ["Y"]
    return feeds, outputs, opset, attributes


GROUP_QUERY_INPUTS = [
    "query",
    "key",
    "value",
    "past_key",
    "past_value",
    "seqlens_k",
    "total",
    "cos",
    "sin",
]
GROUP_QUERY_INPUTS += [
    "position_ids",
    "bias",
    "head_sink",
    "k_scale",
    "v_scale",
    "q_norm",
    "k_norm",
]
GROUP_QUERY_INPUTS += ["query_seqlens"]
STEPS = ["prompt", "decode", "chunk", "padded chunks", "shared cache"]


def group_query_model(feeds, more_outputs=(), **attributes):
    cache = feeds.get("past_key", feeds["query"])
    outputs = {"output": feeds["query"], "present_key": cache, "present_value": cache}
    outputs |= dict.fromkeys(more_outputs, feeds["query"])
    return microsoft_model("GroupQueryAttention", GROUP_QUERY_INPUTS, feeds, outputs, **attributes)


class GroupQueryNode(RandomNode):
    """A random node. `new` counts each sequence's real queries, and `lengths` all its tokens."""

    def __init__(self, seed, step, dtype=np.float32, options=True):
        super().__init__(seed, dtype)
        rng = self.rng
        self.kv_heads, self.dim = int(rng.integers(1, 4)), int(rng.choice([16, 32, 80]))
        self.heads = self.kv_heads * int(rng.integers(1, 5))
        self.attributes = {"num_heads": self.heads, "kv_num_heads": self.kv_heads}
        self._choose_lengths(step)
        self._add_tensors(step)
        if options:
            self._add_options(step)

    def _choose_lengths(self, step):
        rng = self.rng
        self.batch = 1 if step == "chunk" else int(rng.integers(1, 4))
        self.tokens = 1 if step in ("decode", "shared cache") else int(rng.integers(2, 150))
        self.new = np.full(self.batch, self.tokens)
        if step in ("prompt", "padded chunks"):
            self.new[1:] = rng.integers(step == "prompt", self.tokens + 1, self.batch - 1)
        self.past = rng.integers(1, 300, self.batch) * (step != "prompt")
        self.lengths = self.past + self.new
        self.total = int(self.past.max()) + self.tokens

    def _add_tensors(self, step):
        feeds = self.feeds = {
            "seqlens_k": self.lengths.astype(np.int32) - 1,
            "total": np.array(self.total, np.int32),
        }
        if step != "shared cache" and self.chance():
            width = (self.heads + 2 * self.kv_heads) * self.dim
            feeds["query"] = self.normal(self.batch, self.tokens, width)
        else:
            feeds["query"] = self.normal(self.batch, self.tokens, self.heads * self.dim)
            tokens = 0 if step == "shared cache" else self.tokens
            for name in ("key", "value"):
                feeds[name] = self.normal(self.batch, tokens, self.kv_heads * self.dim)
        if step != "prompt" or self.chance():
            grows = step != "shared cache" and self.chance()
            slots = self.total - self.tokens if grows else self.total + int(self.rng.integers(9))
            for name in ("past_key", "past_value"):
                feeds[name] = self.normal(self.batch, self.kv_heads, slots, self.dim)
        if step == "padded chunks":
            feeds["query_seqlens"] = self.new.astype(np.int32)

    def _add_options(self, step):
        rng, feeds = self.rng, self.feeds
        choices = {"scale": 0.11, "softcap": 2.0, "smooth_softmax": 1}
        choices |= {"local_window_size": int(rng.integers(1, 200))}
        self.attributes |= {name: x for name, x in choices.items() if self.chance()}
        if step != "padded chunks" and "local_window_size" not in self.attributes and self.chance():
            self.attributes["causal"] = 0
        if self.chance(0.6):
            self.attributes |= {"do_rotary": 1, "rotary_interleaved": int(self.chance())}
            angles = rng.uniform(0, 7, (self.total + 20, rng.choice([8, self.dim // 2])))
            feeds |= {"cos": np.cos(angles).astype(self.dtype)}
            feeds |= {"sin": np.sin(angles).astype(self.dtype)}
            if self.chance():
                feeds["position_ids"] = rng.integers(0, 20, (self.batch, self.tokens))
        if self.chance():
            leading = [size if self.chance() else 1 for size in (self.batch, self.heads)]
            feeds["bias"] = self.normal(*leading, self.tokens, self.total)
        if self.chance():
            feeds["head_sink"] = self.normal(self.heads)

    def quantize(self, mode, code_type=np.int8):
        shape = (1,) if mode == "PER_TENSOR" else (1, self.kv_heads, 1, self.dim)
        self.attributes |= {"k_quant_type": mode, "v_quant_type": mode, "kv_cache_bit_width": 8}
        for past, scale in (("past_key", "k_scale"), ("past_value", "v_scale")):
            empty = np.zeros((self.batch, self.kv_heads, 0, self.dim))
            self.feeds[past] = (30 * self.feeds.get(past, empty)).clip(-127, 127).astype(code_type)
            self.feeds[scale] = self.rng.uniform(0.02, 0.04, shape).astype(np.float32)

    def model(self):
        return group_query_model(self.feeds, **self.attributes)

    def specified(self, outputs):
        """Padded queries, and slots past a sequence's length, may hold anything."""
        y, *caches = outputs
        is_query = np.arange(self.tokens) < self.new[:, None]
        is_key = np.arange(caches[0].shape[2]) < self.lengths[:, None]
        return [y[is_query], *(cache.swapaxes(1, 2)[is_key] for cache in caches)]


MULTI_HEAD_INPUTS = [
    *("query", "key", "value", "qkv_bias", "mask", "bias", "past_key", "past_value"),
    *("past_length", "cache_indirection"),
]
MASKS = [None, "ends", "ends and sums", "keys", "queries and keys"]
LOWEST = float(np.finfo(np.float32).min)


def multi_head_model(feeds, outputs=("output",), **attributes):
    outputs = dict.fromkeys(outputs, feeds["query"])
    return microsoft_model("MultiHeadAttention", MULTI_HEAD_INPUTS, feeds, outputs, **attributes)


class MultiHeadNode(RandomNode):
    def __init__(self, seed, dtype=np.float32):
        super().__init__(seed, dtype)
        rng = self.rng
        self.batch, self.heads = map(int, rng.integers(1, 4, 2))
        self.queries = 1 if self.chance() else int(rng.integers(2, 150))
        self.dim = int(rng.choice([8, 32, 40]))
        choices = {"scale": 0.2, "unidirectional": 1}
        choices["mask_filter_value"] = float(rng.choice([-3, LOWEST]))
        self.attributes = {name: x for name, x in choices.items() if self.chance()}
        self.attributes["num_heads"] = self.heads
        self.feeds, self.outputs = {}, ["output"]

    def _add_masks(self, form, keys):
        """With the lowest number as the filter, some rows see no key. At -10000, f32 would round
        such a row's scores to a thousandth."""
        rng, batch = self.rng, self.batch
        may_hide_all = "mask_filter_value" in self.attributes
        ends = rng.integers(not may_hide_all, keys + 1, batch)
        flags = rng.integers(0, 2, (batch, self.queries, keys))
        flags[..., 0] |= not may_hide_all
        masks = {
            "ends": ends,
            "ends and sums": np.concatenate([ends, *[np.cumsum([0, *ends])] * 2]),
            "keys": flags[:, 0],
            "queries and keys": flags,
        }
        if form:
            self.feeds["mask"] = masks[form].astype(np.int32)
        if "past" not in self.feeds and self.chance():
            leading = [size if self.chance() else 1 for size in (batch, self.heads)]
            self.feeds["bias"] = self.normal(*leading, self.queries, keys)

    def make_multi_head(self, cache, mask):
        tokens = (
            self.queries if cache == "past" or self.chance() else int(self.rng.integers(1, 200))
        )
        past = int(self.rng.integers(0, 200)) if cache == "past" else 0
        v_dim = 24 if not cache and self.chance() else self.dim
        self.feeds["query"] = self.normal(self.batch, self.queries, self.heads * self.dim)
        for name, dim in (("key", self.dim), ("value", v_dim)):
            shape = (self.heads, tokens, dim) if cache == "cross" else (tokens, self.heads * dim)
            self.feeds[name] = self.normal(self.batch, *shape)
            if cache == "past":
                self.feeds[f"past_{name}"] = self.normal(self.batch, self.heads, past, dim)
        if cache == "past" or self.chance():
            self.outputs += ["present_key", "present_value"]
        if self.chance():
            self.feeds["qkv_bias"] = self.normal(self.heads * (2 * self.dim + v_dim)) / 2
        self._add_masks(mask, past + tokens)
