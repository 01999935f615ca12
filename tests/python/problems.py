"""Hypothesis strategies for whole calls."""

import numpy as np
from hypothesis import strategies as st


@st.composite
def bands(draw, batch, sq, sk):
    def maybe(strategy):
        return draw(st.none() | strategy)

    def each(lo, hi):
        return maybe(
            st.integers(lo, hi) | st.lists(st.integers(lo, hi), min_size=batch, max_size=batch)
        )

    origin = draw(st.sampled_from([0, 0, 5, 2**31 - 200]))
    band = {
        "causal": draw(st.booleans()),
        "sink_tokens": draw(st.integers(0, 4)),
        "chunk": maybe(st.integers(1, 20)),
        "kv_origin": origin,
        "q_len": each(0, sq),
        "kv_start": each(max(origin - 3, 0), origin + sk // 2),
        "kv_len": each(origin + sk // 2, origin + sk),
        "q_offset": each(origin - 3, origin + sk),
        "window": maybe(st.integers(1, 30)),
    }
    if band["q_offset"] is None:
        band["align"] = draw(st.sampled_from(["bottom_right", "top_left"]))
    if band["window"] is None:
        band["left"] = maybe(st.integers(0, 30))
        band["right"] = None if band["causal"] else maybe(st.integers(0, 30))
    if draw(st.booleans()):
        rng = np.random.default_rng(draw(st.integers(0, 99)))
        band["key_range"] = origin + np.sort(rng.integers(-2, sk + 3, (batch, sq, 2)))
    return band


@st.composite
def problems(draw):
    """(q, k, v, options), in float32."""
    batch, kv_heads, group = (draw(st.integers(1, 3)) for _ in range(3))
    sq, sk, dim, v_dim = (draw(st.integers(*span)) for span in ((0, 24), (0, 70), (1, 40), (1, 40)))
    heads = kv_heads * group
    rng = np.random.default_rng(draw(st.integers(0, 99)))

    def normal(*shape):
        return rng.standard_normal(shape, np.float32)

    options = draw(bands(batch, sq, sk))
    masks = [None, None, normal(sq, sk), normal(batch, 1, 1, sk) > -1, normal(heads, sq, sk) > 0]
    near = options["kv_origin"] < 100  # f32 cannot tell ALiBi's distances apart at 2^31
    choices = {
        "scale": [None, 0.3, -0.2],
        "softcap": [None, 2.0],
        "sinks": [None, normal(heads)],
        "alibi_slopes": [None, normal(heads) / 8, normal(batch, heads) / 8] if near else [None],
        "mask": masks,
    }
    for name, values in choices.items():
        options[name] = values[draw(st.integers(0, len(values) - 1))]
    q, k = normal(batch, sq, heads, dim), normal(batch, sk, kv_heads, dim)
    return q, k, normal(batch, sk, kv_heads, v_dim), options
