"""Seeded graphs that are attention or nearly so, compared with the stock runtime.

`python onnx_near_misses.py FIRST END` tries that range of seeds on each kind of graph.
"""

import sys
from collections import Counter

import numpy as np

from bandattn.compat.onnxruntime import nodes_left, nodes_taken
from onnx import TensorProto, helper, numpy_helper
from onnx_models import attention_model, model_of, run, session_of, type_of
from onnx_nodes import (
    MASKS,
    STEPS,
    GroupQueryNode,
    MultiHeadNode,
    RandomNode,
    multi_head_model,
    standard_node,
)


class Case(RandomNode):
    least_size = 0
    rigid = ()  # inputs that keep their shape

    def __init__(self, seed):
        super().__init__([seed, 1], np.float32)
        self.seed, self.dtype = seed, self.pick(np.float32, np.float32, np.float32, np.float16)
        self.unused = ()  # inputs that are not all read, since the queries' positions hide a part

    def specified(self, outputs):
        return outputs

    def pick(self, *values):
        return values[self.rng.integers(len(values))]

    def rarely(self, usual, *others):
        return self.pick(*others) if self.chance(0.06) else usual

    def spoil_numbers(self, x, is_mask):
        """Puts an extreme number in one element, one row or one column."""
        if x.dtype.kind == "f":
            lowest = np.finfo(x.dtype).min
            number = self.pick(np.nan, np.inf, -np.inf, *[lowest, -np.inf] * 2 * is_mask)
        else:
            number = self.pick(0, 0, 1, -1)
        at = [self.rng.integers(size) for size in x.shape]
        if at and self.chance(0.7 if is_mask else 0.2):
            at[self.pick(-1, -1, -min(2, len(at)))] = slice(None)
        x[tuple(at)] = number

    def spoil_shape(self, x):
        """Changes one size, or adds or drops an axis."""
        shape, axis = list(x.shape), self.rng.integers(x.ndim or 1)
        size = shape[axis] if shape else 1
        shape[axis : axis + 1] = self.pick(
            [self.least_size], [1], [size + 1], [2 * size], [1, size], []
        )
        return np.resize(x, shape)

    def spoil_feeds(self, feeds, p):
        for _ in range(2):
            name = self.pick(*feeds, *[name for name in feeds if "mask" in name or name == "bias"])
            if self.chance(p) and feeds[name].size and name not in self.unused:
                feeds[name] = feeds[name].copy()
                self.spoil_numbers(feeds[name], "mask" in name or name == "bias")
            elif self.chance(p / 3) and name not in self.rigid:
                feeds[name] = self.spoil_shape(feeds[name])


class Chain(Case):
    """Written-out attention, in which each choice is now and then one that no exporter makes."""

    def __init__(self, seed):
        super().__init__(seed)
        self.nodes, self.feeds, self.constants, self.inner = [], {}, [], []
        self.lead = self.rarely(self.pick([2, 4], [1, 2], [6]), [], [0, 2], [3, 1, 2], [1] * 7)
        self.queries = self.rarely(self.pick(1, 5, 19), 0)
        self.keys = self.rarely(self.pick(1, 7, 7, 70), 0)
        dim = self.rarely(8, 0, 1, 1025)
        q = self.scaled(self.operand(self.queries, dim), 0.2)
        rank = len(self.lead) + 2
        self.repeats = len(self.lead) == 2 and self.chance()
        k = self.cache(dim)
        swap = list(range(self.feeds[k].ndim if k in self.feeds else 4))
        k = self.scaled(self.node("Transpose", k, perm=swap[:-2] + swap[:-3:-1]), 0.2)
        weights = self.softmax(self.masked(self.scaled(self.node("MatMul", q, k), 0.6)), rank)
        y = self.node("MatMul", weights, self.cache(self.rarely(5, 0, 1, 1025)))
        if self.chance():
            y = self.node("Transpose", y, perm=[*self.rng.permutation(rank - 1), rank - 1])
        self.outputs = self.rarely([y], [self.pick(*self.inner)], [y, self.pick(*self.inner[:-1])])
        self.spoil_feeds(self.feeds, 0.15)

    def node(self, operator, *inputs, **attributes):
        self.inner.append(name := f"t{len(self.nodes)}")
        self.nodes.append(helper.make_node(operator, inputs, [name], **attributes))
        return name

    def feed(self, x, kind="x"):
        self.feeds[name := f"{kind}{len(self.feeds)}"] = np.asarray(x)
        return name

    def constant(self, x, dtype=None):
        with np.errstate(over="ignore"):
            array = np.array(x, dtype or self.dtype)
        self.constants.append(numpy_helper.from_array(array, f"c{len(self.constants)}"))
        return self.constants[-1].name

    def reshaped(self, x, shape):
        target = np.array(shape, np.int64)
        return self.node(
            "Reshape", x, self.feed(target) if self.chance() else self.constant(target, np.int64)
        )

    def operand(self, tokens, dim):
        lead = self.rarely(self.lead, [1] * len(self.lead), self.lead[1:], [2, *self.lead])
        if len(lead) == 2 and self.chance():
            x = self.feed(self.normal(lead[0], tokens, lead[1], dim) / max(dim, 1) ** 0.25)
            return self.node("Transpose", x, perm=[0, 2, 1, 3])
        shape = self.rarely([*lead, tokens, dim], [dim], [tokens])
        return self.feed(self.normal(*shape) / max(dim, 1) ** 0.25)

    def cache(self, dim):
        if not self.rarely(self.repeats, False):
            return self.operand(self.keys, dim)
        batch, heads = self.lead
        group = self.rarely(2, heads, 1)
        x = self.feed(self.normal(batch, heads // group, 1, self.keys, dim))
        x = self.node("Expand", x, self.constant([1, 1, group, 1, 1], np.int64))
        return self.reshaped(x, [batch, heads, self.keys, dim])

    def scaled(self, x, p):
        if not self.chance(p):
            return x
        number = self.rarely(self.pick(0.5, 2, -1), 0, np.inf, -np.inf, np.nan)
        number = np.full(self.rarely(self.pick((), (1,)), (1, 1), (1,) * 5), number, self.dtype)
        factor = self.feed(number) if self.chance() else self.constant(number)
        return self.node(*self.pick(("Mul", x, factor), ("Mul", factor, x), ("Div", x, factor)))

    def mask(self, x, scores):
        shape = [self.pick(size, size, 1) for size in scores][self.pick(0, 0, 1, 2) :]
        seen = self.rng.random(self.rarely(shape, [2, *scores])) < self.pick(0.3, 0.8, 1)
        half = self.dtype == np.float16
        low = self.pick(-np.inf, *([] if half else [np.finfo(np.float32).min, -3e38, -1e30]))
        match self.pick("add", "add", "bias", "keep", "hide", "clamp"):
            case "add":
                return self.node(
                    "Add", x, self.feed(np.where(seen, 0, low).astype(self.dtype), "mask")
                )
            case "bias":
                bias = self.normal(*seen.shape) + self.dtype(self.rarely(0, -low))
                return self.node("Add", self.feed(bias, "mask"), x)
            case "keep":
                return self.node("Where", self.feed(seen, "mask"), x, self.constant(low))
            case "hide":
                fill = self.constant(self.rarely(low, -5, np.nan))
                return self.node("Where", self.feed(~seen, "mask"), fill, x)
        return self.node("Max", x, self.constant(self.rarely(low, 0)))

    def masked(self, x):
        scores = between = [*self.lead, self.queries, self.keys]
        if reshapes := self.chance(0.25):
            count, matrix = int(np.prod(self.lead)), scores[-2:]
            between = self.pick([count // 2, 2, *matrix], [count, *matrix])
            between = self.rarely(between, [count, np.prod(matrix)], [count, *matrix[::-1]])
            x = self.reshaped(x, between)
        for _ in range(self.pick(0, 1, 1, 2, 3)):
            x = self.scaled(self.mask(x, between), 0.03)
        if reshapes:
            x = self.reshaped(x, self.rarely(scores, between, [*self.lead[::-1], *scores[-2:]]))
        return x

    def softmax(self, x, rank):
        own = type_of(np.zeros(0, self.dtype))
        if casts := self.chance(0.2):
            x = self.node("Cast", x, to=self.rarely(TensorProto.FLOAT, TensorProto.FLOAT16))
        x = self.node("Softmax", x, axis=self.rarely(self.pick(-1, rank - 1), 0, -2))
        if casts:
            x = self.node("Cast", x, to=own)
        if self.chance(0.3):
            x = self.node("Where", self.node("IsNaN", x), self.constant(self.rarely(0, 1)), x)
        return x

    def model(self):
        model = model_of(self.nodes, self.feeds, {}, self.pick(11, 14, 18, 21))
        model.graph.output.extend(map(helper.make_empty_tensor_value_info, set(self.outputs)))
        model.graph.initializer.extend(self.constants)
        declares_sizes = self.chance()
        for given, x in zip(model.graph.input, self.feeds.values(), strict=True):
            shape = x.shape if declares_sizes or x.size == 1 else [None] * x.ndim
            if self.chance(0.9):
                given.CopyFrom(helper.make_tensor_value_info(given.name, type_of(x), shape))
        return model


class Operator(Case):
    """A well-formed node, with a few of its inputs, outputs and attributes spoiled."""

    def spoil(self, feeds, outputs, attributes, odd_attributes):
        self.feeds, self.outputs, self.attributes = feeds, list(outputs), attributes
        self.spoil_feeds(feeds, 0.35)
        if self.chance(0.1) and len(feeds) > 1:
            del feeds[self.pick(*sorted(set(feeds) - {"Q", "V", "query", "input", "cache"}))]
        if self.chance(0.1):
            del self.outputs[self.pick(1, 2) :]
        if self.chance(0.2):
            name = self.pick(*odd_attributes)
            attributes[name] = self.pick(*odd_attributes[name])

    def resize_heads(self, feeds, names, may_lack_channels=True):
        """Empties one axis of these inputs, or makes their heads too wide for the kernels."""
        axis, times = self.pick((0, 0), (-2, 0), (-1, 0 if may_lack_channels else 2), (-1, 350))
        for name in names:
            if name in feeds and feeds[name].size < 20_000:
                feeds[name] = np.repeat(feeds[name] / 4, times, axis)


ODD_NUMBERS = [0.0, -0.5, np.inf, np.nan]


class Standard(Operator):
    def specified(self, outputs):
        """The standard's node tests demand -inf for a hidden score. The runtime has a number."""
        return [np.where(x == np.finfo(x.dtype).min, -np.inf, x) for x in outputs]

    def model(self):
        cache, queries = self.pick("none", "past", "nonpad"), self.pick(1, 2, 20)
        feeds, outputs, opset, attributes = standard_node(self.seed, cache, queries)
        feeds = {
            name: x if x.dtype in (bool, np.int64) else x.astype(self.dtype)
            for name, x in feeds.items()
        }
        if cache == "past":  # the runtime joins an empty tensor of any shape to unwritten memory
            self.least_size = 1
        elif self.chance(0.15):
            self.resize_heads(feeds, self.pick("Q", "QK", "KV", "V", "QKV"))
        keys = feeds["K"].shape[-2] + (feeds["past_key"].shape[2] if cache == "past" else 0)
        if (
            cache == "nonpad"
            or (attributes["is_causal"] and feeds["K"].shape[-2] > queries)
            or max(attributes.get(f"{side}_window_size", -1) for side in ("left", "right")) >= 0
            or feeds.get("attn_mask", np.zeros(keys)).shape[-1] < keys
        ):
            self.unused = ("K", "V", "past_key", "past_value")
        if opset == 25 and (self.unused or attributes["is_causal"]):
            self.unused += ("attn_mask",)
        odd = {"scale": ODD_NUMBERS, "softcap": ODD_NUMBERS, "is_causal": [2, -1]}
        odd |= {"softmax_precision": [0, 6, 10], "q_num_heads": [1, 7], "kv_num_heads": [1, 7]}
        self.spoil(feeds, outputs, attributes, odd | {"qk_matmul_output_mode": [-1, 4]})
        return attention_model(feeds, self.outputs, opset, **attributes)


class GroupQuery(Operator):
    rigid = ("position_ids",)  # the runtime aborts if they lack an axis

    def model(self):
        node = GroupQueryNode(self.seed, self.pick(*STEPS), self.dtype)
        # The runtime does not write rows that pad a chunk, and its kernels give those that pad a
        # prompt different windows.
        if "query_seqlens" in node.feeds or "local_window_size" in node.attributes:
            self.specified, self.rigid = node.specified, (*self.rigid, "query")
            self.unused = ("query_seqlens", "seqlens_k")
        if "local_window_size" in node.attributes:
            self.unused += ("past_key", "past_value")
        if node.batch > 1:
            self.unused += ("past_key", "past_value", "key", "value", "query", "cos", "sin")
        if self.chance(0.1):
            names = ["query", "key", "value", "past_key", "past_value"]
            self.resize_heads(node.feeds, names, may_lack_channels=False)  # the runtime crashes
        odd = {"scale": ODD_NUMBERS, "softcap": ODD_NUMBERS, "local_window_size": [0, -2, 2**40]}
        odd |= {name: [2, -1] for name in ("do_rotary", "smooth_softmax", "rotary_interleaved")}
        self.spoil(node.feeds, [], node.attributes, odd)
        return node.model()


class MultiHead(Operator):
    rigid = ("value", "past_value")  # the runtime reads them without a check of their head sizes

    def make(self, node):
        node.make_multi_head(self.pick(None, "past", "cross"), self.pick(*MASKS))
        if self.chance(0.15) and "past_key" not in node.feeds:
            names = self.pick(["query"], ["value"], ["key", "value"], ["query", "key", "value"])
            self.resize_heads(node.feeds, names, may_lack_channels=False)
        if self.chance(0.1):
            node.feeds["past_length"] = np.array([self.pick(0, 3)], np.int32)

    def model(self):
        node = MultiHeadNode(self.seed, self.dtype)
        self.make(node)
        # At the default of -10000, f32 rounds the scores of a wholly masked row to a thousandth.
        node.attributes.setdefault("mask_filter_value", -30.0)
        odd = {"scale": ODD_NUMBERS, "unidirectional": [2, -1]}
        odd |= {"mask_filter_value": [0.0, 3.0, -1e30, -np.inf, np.inf, np.nan]}
        self.spoil(node.feeds, node.outputs, node.attributes, odd)
        return multi_head_model(node.feeds, self.outputs, **node.attributes)


class Scatter(Operator):
    def model(self):
        feeds = {"cache": self.normal(2, 3, 6, 4), "update": self.normal(2, 3, 2, 4)}
        feeds["at"] = self.rng.integers(-1, 7, 2)
        if self.chance(0.2):
            self.resize_heads(feeds, self.pick(["update"], ["cache", "update"]))
        attributes = {"mode": self.pick("linear", "circular")}
        self.spoil(feeds, [], attributes, {"axis": [0, 1, 3, -4, 4], "mode": ["ring"]})
        node = helper.make_node("TensorScatter", list(feeds), ["out"], **attributes)
        return model_of([node], feeds, {"out": type_of(feeds["cache"])}, 24)


KINDS = {kind.__name__: kind for kind in (Chain, Standard, GroupQuery, MultiHead, Scatter)}


def compare(kind, seed):
    """Raises if the plug-in differs from the runtime, and otherwise says who ran the graph."""
    case = KINDS[kind](seed)
    with np.errstate(all="ignore"):
        model = case.model()
    try:
        stock = run(session_of(model, plug_in=False), case.feeds)
    except Exception:
        return "refused"
    session = session_of(model)
    ours = run(session, case.feeds)
    if not nodes_taken(session):
        return "left"
    tolerance = 8e-3 if case.dtype == np.float16 else 2e-5
    for mine, theirs in zip(case.specified(ours), case.specified(stock), strict=True):
        np.testing.assert_allclose(mine, theirs, tolerance, tolerance, strict=True)
    return "handed back" if nodes_left(session) else "taken"


if __name__ == "__main__":
    for kind in KINDS:
        print(kind, Counter(compare(kind, seed) for seed in range(*map(int, sys.argv[1:]))))
