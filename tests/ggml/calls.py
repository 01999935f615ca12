"""Calls of ggml's flash-attention operator: random ones, their results in float64, and their file.

Arrays have NumPy's order of axes, which is the reverse of ggml's.
"""

import struct
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, dequantize, quantize
from ml_dtypes import bfloat16, float8_e4m3fn
from numpy.lib.array_utils import byte_bounds

Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, IQ4_NL, MXFP4 = (
    np.dtype([(kind, np.uint8, GGML_QUANT_SIZES[GGMLQuantizationType[kind]][1])])
    for kind in ("Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "IQ4_NL", "MXFP4")
)
TYPES = {
    **{"f32": np.float32, "f16": np.float16, "bf16": bfloat16, "f8_e4m3": float8_e4m3fn},
    **{dtype.names[0].lower(): dtype for dtype in (Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, IQ4_NL)},
}
_NUMBERS = {np.float32: 0, np.float16: 1, np.int32: 26, bfloat16: 30, float8_e4m3fn: 43}


def _type_number(dtype: np.dtype) -> int:
    return GGMLQuantizationType[dtype.names[0]] if dtype.names else _NUMBERS[dtype.type]


def _block_size(dtype: np.dtype) -> int:
    return 32 if np.dtype(dtype).names else 1


def stored(x: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Floats in a cache's type. An element of a quantised one is a block."""
    if _block_size(dtype) == 1:
        return x.astype(dtype)
    if dtype == IQ4_NL:  # gguf cannot write it, but q4_0's codes are in the same order
        return stored(x / 16, Q4_0).view(dtype).copy()
    return quantize(x.astype(np.float32), _type_number(dtype)).view(dtype).copy()


def numbers(cache: np.ndarray) -> np.ndarray:
    if _block_size(cache.dtype) == 1:
        return cache.astype(np.float64)
    kind = _type_number(cache.dtype)
    return dequantize(np.ascontiguousarray(cache).view(np.uint8), kind).astype(np.float64)


@dataclass(frozen=True)
class Call:
    q: np.ndarray  # (B, H, Sq, D)
    k: np.ndarray  # (Bk, Hk, cells, D)
    v: np.ndarray  # (Bv, Hv, cells, Dv)
    mask: np.ndarray | None  # (Bm, Hm, at least Sq, Sk)
    sinks: np.ndarray | None  # (H)
    kv_rows: np.ndarray | None  # (B, Sk)
    scale: float
    max_bias: float
    softcap: float
    threads: int
    precision: int = 0
    n_kv_max: int = 0
    use_ref: bool = False
    stray_source: int = 0  # the index of a source that ggml does not use today
    stray_param: int = 0

    @property
    def sources(self) -> tuple[np.ndarray | None, ...]:
        return self.q, self.k, self.v, self.mask, self.sinks, self.kv_rows

    @property
    def fields(self) -> tuple[float, ...]:
        """As in calls.h, from the operation on."""
        shared = self.threads, self.use_ref, self.stray_source, self.stray_param
        return 0, *shared, 0, self.precision, self.n_kv_max, self.scale, self.max_bias, self.softcap

    @property
    def output_shape(self) -> tuple[int, ...]:
        batch, heads, queries, _ = self.q.shape
        return batch, queries, heads, self.v.shape[3] * _block_size(self.v.dtype)


def _divisor(rng: np.random.Generator, n: int) -> int:
    return int(rng.choice([d for d in range(1, n + 1) if n % d == 0]))


def _random_tensor(rng: np.random.Generator, shape: tuple[int, ...], dtype: type) -> np.ndarray:
    """Contiguous, or as llama.cpp has it: a view of a larger buffer with the heads innermost."""
    if rng.random() < 0.3:
        return stored(rng.standard_normal(shape, np.float32), dtype)
    batch, heads, tokens, dim = shape
    buffer = stored(rng.standard_normal((batch, tokens + 3, heads, dim), np.float32), dtype)
    return buffer[:, 1 : tokens + 1].transpose(0, 2, 1, 3)


def _random_mask(rng: np.random.Generator, shape: tuple[int, ...], alibi: bool) -> np.ndarray:
    batch, heads, queries, keys = shape
    mask = np.empty(shape, np.float16)
    for b in range(batch):
        used = rng.integers(1, keys + 1)  # the other cells are empty, or another sequence's
        position = np.where(np.arange(keys) < used, np.arange(keys), 1 << 20)
        if rng.random() < 0.5:
            rng.shuffle(position)
        distance = np.arange(used - queries, used)[:, None] - position
        for h in range(heads):
            visible = (distance >= 0) & (distance < rng.choice([7, 100, keys]))
            if rng.random() < 0.25:
                visible = (position < used) & (rng.random(distance.shape) < 0.5)
            bias = rng.standard_normal(distance.shape) * (rng.random() < 0.25)
            mask[b, h] = np.where(visible, -abs(distance) if alibi else bias, -np.inf)
    return mask


def random_call(seed: int) -> Call:
    rng = np.random.default_rng(seed)

    def sometimes(probability: float) -> bool:
        return bool(rng.random() < probability)

    # ggml has three paths: key by key, tiled from 64 queries on, and split-KV in a long decode.
    batch, heads = int(rng.choice([1, 1, 2, 4, 6])), int(rng.choice([1, 4, 6, 9, 12]))
    queries = int(rng.choice([1, 1, 2, 5, 17, 64, 83]))
    keys = int(rng.choice([1, 31, 256, 300, 512, 1100] if queries < 17 else [40, 131, 256]))
    dim, v_dim = [(64, 64), (32, 32), (40, 40), (128, 128), (48, 16), (16, 72)][rng.integers(6)]
    mla, paged, alibi = sometimes(0.1), sometimes(0.3), sometimes(0.25)
    types = [*TYPES.values(), np.float32, np.float16, bfloat16]
    k_type = v_type = types[rng.integers(len(types))]
    if sometimes(0.15):
        v_type = types[rng.integers(len(types))]
    dim, v_dim = dim + -dim % _block_size(k_type), v_dim + -v_dim % _block_size(v_type)

    k_heads = v_heads = _divisor(rng, heads)
    k_batch = v_batch = 1 if paged else batch
    if sometimes(0.25):
        v_heads = _divisor(rng, heads)
    if not paged and sometimes(0.3):
        k_batch, v_batch = _divisor(rng, batch), _divisor(rng, batch)
    cells = 2 * keys + 5 if paged else keys
    if mla:
        queries, dim = min(queries, 5), 576
        k = _random_tensor(rng, (k_batch, 1, cells, dim), k_type)
        v = k[..., : 512 // _block_size(k_type)]
    else:
        k = _random_tensor(rng, (k_batch, k_heads, cells, dim), k_type)
        v = _random_tensor(rng, (v_batch, v_heads, cells, v_dim), v_type)
    # ggml may round Q to the type of K, or to q8_0 if that is quantised. With a Q that loses
    # nothing, the tolerance can be tight.
    q = _random_tensor(rng, (batch, heads, queries, dim), np.float32)
    q[...] = numbers(stored(q, k_type if _block_size(k_type) == 1 else Q8_0))
    if k_type in (Q4_1, Q5_1):  # then it also rounds each block's sum to f16
        blocks = q.reshape(*q.shape[:3], -1, 32)
        q[...] = np.round(blocks * 127 / abs(blocks).max(-1, keepdims=True)).reshape(q.shape) / 64

    mask = kv_rows = None
    if paged or alibi or sometimes(0.85):
        mask_batch = _divisor(rng, batch) if sometimes(0.4) else batch
        mask_heads = _divisor(rng, heads) if sometimes(0.4) else 1
        mask = _random_mask(rng, (mask_batch, mask_heads, queries, keys), alibi)
        if sometimes(0.2):
            mask = np.concatenate([mask, np.zeros_like(mask)], axis=2)
    if paged:
        kv_rows = np.stack([rng.permutation(cells)[:keys] for _ in range(batch)]).astype(np.int32)
        if sometimes(0.3):
            kv_rows.sort()
        hidden = np.isneginf(mask[:, :, :queries]).all((1, 2))[np.arange(batch) % len(mask)]
        kv_rows[hidden & (rng.random(hidden.shape) < rng.choice([0.5, 1]))] = -1

    return Call(
        q,
        k,
        v,
        mask,
        sinks=rng.standard_normal(heads, np.float32) if sometimes(0.3) else None,
        kv_rows=kv_rows,
        scale=float(np.float32(rng.uniform(0.5, 1.2) / dim**0.5)),
        max_bias=float(rng.choice([8, 16])) if alibi else 0,
        softcap=float(rng.choice([2, 30, -3])) if sometimes(0.25) else 0,
        threads=int(rng.integers(1, 5)),
        precision=int(rng.choice([0, 10, 15])),
        n_kv_max=keys if sometimes(0.2) else 0,
    )


def _read_by_each_head(call: Call, cache: np.ndarray) -> tuple[np.ndarray, ...]:
    """The index into K or V that gives (B, H, Sk) keys."""
    batch, heads = call.q.shape[:2]
    b = np.arange(batch) // (batch // cache.shape[0])
    h = np.arange(heads) // (heads // cache.shape[1])
    rows = np.arange(cache.shape[2])[None] if call.kv_rows is None else call.kv_rows
    return np.broadcast_arrays(b[:, None, None], h[:, None], rows[:, None])


def _bias(call: Call) -> np.ndarray:
    batch, heads, queries, _ = call.q.shape
    if call.mask is None:
        return np.zeros((batch, heads, queries, call.k.shape[2]))
    repeats = batch // call.mask.shape[0], heads // call.mask.shape[1], 1, 1
    h, n = np.arange(heads), 1 << (heads.bit_length() - 1)
    slopes = 2.0 ** (-call.max_bias * np.where(h < n, (h + 1) / n, (2 * (h - n) + 1) / (2 * n)))
    return slopes[:, None, None] * np.tile(call.mask[:, :, :queries], repeats).astype(np.float64)


def weights_and_values(call: Call) -> tuple[np.ndarray, np.ndarray]:
    """By the definition, in float64: (B, H, Sq, Sk) and (B, H, Sk, Dv)."""
    k, v = (numbers(x)[_read_by_each_head(call, x)] for x in (call.k, call.v))
    scores = call.scale * call.q.astype(np.float64) @ k.mT
    if call.softcap:
        scores = call.softcap * np.tanh(scores / call.softcap)
    scores += _bias(call)
    sinks = np.full(call.q.shape[1], -np.inf) if call.sinks is None else call.sinks
    peak = np.maximum(scores.max(-1, keepdims=True, initial=-1e30), sinks[:, None, None])
    weights = np.exp(scores - peak)
    total = weights.sum(-1, keepdims=True) + np.exp(sinks[:, None, None] - peak)
    return weights / np.maximum(total, 1e-300), v


def poisoned(call: Call) -> Call:
    """The same call with NaN in every cell that no query of any head sees."""

    def poison(cache: np.ndarray) -> np.ndarray:
        b, _, rows = _read_by_each_head(call, cache)
        seen = np.zeros((cache.shape[0], cache.shape[2]), bool)
        seen[b[visible], rows[visible]] = True
        nan = np.frombuffer(b"\xff" * cache.itemsize, cache.dtype)  # in a block, its scale is
        return np.where(seen[:, None, :, None], cache, nan)

    visible = np.isfinite(_bias(call)).any(2)
    return replace(call, k=poison(call.k), v=poison(call.v))


def write(calls: list[Call], path: Path) -> None:
    """The structs of driver.c, and then the buffers. Views keep their strides, and share memory."""
    header_size = 16 + len(calls) * (12 + 6 * 10) * 8
    headers, data, output_size = [], bytearray(-header_size % 64), 0
    for call in calls:
        headers.append(struct.pack("9q3d", output_size, *call.fields))
        output_size += 4 * int(np.prod(call.output_shape))
        offsets: dict[int, int] = {}
        for x in call.sources:
            if x is None:
                headers.append(bytes(80))
                continue
            buffer = x if x.base is None else x.base
            start = byte_bounds(buffer)[0]
            if start not in offsets:
                offsets[start] = header_size + len(data)
                data += buffer.ravel("K").tobytes() + bytes(-buffer.nbytes % 64)
            ne, nb = [*x.shape[::-1], 1, 1, 1][:4], [*x.strides[::-1], *[x.nbytes] * 3][:4]
            ne[0], nb[0] = ne[0] * _block_size(x.dtype), x.itemsize
            offset = offsets[start] + x.ctypes.data - start
            headers.append(struct.pack("10q", offset, _type_number(x.dtype), *ne, *nb))
    path.write_bytes(b"".join([struct.pack("2q", len(calls), output_size), *headers, data]))


def read_outputs(calls: list[Call], path: Path) -> list[np.ndarray]:
    """Each as (B, H, Sq, Dv)."""
    ends = np.cumsum([np.prod(call.output_shape) for call in calls])
    *outputs, rest = np.split(np.fromfile(path, np.float32), ends)
    assert not rest.size
    return [x.reshape(c.output_shape).swapaxes(1, 2) for x, c in zip(outputs, calls, strict=True)]
