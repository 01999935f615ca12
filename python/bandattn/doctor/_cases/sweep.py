"""The cases that `check` runs: those at which kernels tend to break, the plainest first.

They are written once, with the queries as the newest tokens unless they say otherwise, and then
given in every form. A kernel gets those that its convention can express.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from typing import Any, get_args

from .case import Case, Form, Options

_CAUSAL: Options = {"right": 0}
_SMALL = [(1, 4), (2, 7), (4, 4), (5, 3), (1, 33), (17, 17), (7, 130), (1, 257)]
_SEVERAL_TILES = [(70, 70), (66, 131)]


def _window(keys: int) -> Options:
    return {"left": keys - 1, "right": 0}


def _sinks(heads: int, logit: float = 2.5) -> Options:
    return {"sinks": [logit + h / 2 for h in range(heads)]}


def _alibi(heads: int, ratio: float = 0.5) -> Options:
    return {"alibi_slopes": [ratio ** (h + 1) for h in range(heads)]}


def _case(sq: int, sk: int, options: Options, **traits: Any) -> Case:
    """Adds the offset at which the queries are the newest tokens, if the options depend on it."""
    case = Case(sq, sk, options, **traits)
    if not options.keys() & {"left", "right", "chunk", "alibi_slopes"}:
        return case
    offsets = [keys - queries for queries, keys in zip(case.q_lens, case.kv_lens, strict=True)]
    offset = offsets if len(set(offsets)) > 1 else offsets[0]
    return replace(case, options=options | {"q_offset": options.get("q_offset", offset)})


def _bands(shapes: list[tuple[int, int]]) -> Iterator[Case]:
    for sq, sk in shapes:
        yield Case(sq, sk)
        window = 128 if sk > 128 else min(sk, 16) // 2
        for offset in dict.fromkeys([sk - sq, 0, *[(sk - sq) // 2] * (sk > sq)]):
            yield _case(sq, sk, _CAUSAL | {"q_offset": offset})
            yield _case(sq, sk, _window(window) | {"q_offset": offset})
        yield _case(sq, sk, {"left": 2, "right": 1})
        if sk > sq + 1:  # a cache with room to spare
            yield _case(sq, sk, _CAUSAL | {"kv_len": sk - max(sk // 4, 1)})


def _edges() -> Iterator[Case]:
    """Whole tiles, one key, bounds of 0 and past the end, and whole tiles without a key."""
    for sq, sk in ((1, 1), (1, 256), (128, 128), (129, 129), (200, 65)):
        yield from (_case(sq, sk, band) for band in ({}, _CAUSAL))
    # These follow each other with the same shapes, which shows a plan that was wrongly kept.
    for band in (_window(1), _window(40), {"left": 3}, {"right": 3}, {"left": 0, "right": 2}):
        yield _case(9, 20, band)
    yield _case(200, 200, _window(64))
    yield _case(200, 200, {"left": 70, "right": 37})
    yield _case(70, 3, _CAUSAL | _sinks(2))
    yield _case(2, 400, _window(20) | {"sink_tokens": 140})
    # Each edge of the band passes the corners of tiles at each distance from -2 to 2.
    for offset in range(254, 259):
        for band in (_CAUSAL, _window(257)):
            yield _case(130, 130 + offset, band, heads=1, kv_heads=1)


def _padding_and_chunks() -> Iterator[Case]:
    for sq, sk in ((1, 150), (40, 40)):
        for band in ({}, _window(30) | {"sink_tokens": 2}, _CAUSAL | {"chunk": 16}):
            yield _case(sq, sk, band | {"kv_start": [3, sk - 7]}, batch=2)
        yield _case(sq, sk, _CAUSAL | {"chunk": 12})


def _page_sizes() -> Iterator[Case]:
    """Pages that tiles straddle, and a long block table."""
    for sq, sk, size in ((1, 130, 1), (1, 130, 24), (17, 130, 24), (17, 130, 48), (1, 4200, 16)):
        yield _case(sq, sk, _CAUSAL, form="paged", page_size=size)


def _score_modifications() -> Iterator[Case]:
    """Each has an effect large enough to show in bf16."""
    for sq, sk in ((2, 7), (1, 33)):
        gaps, bias = [j % 3 != 1 for j in range(sk)], [j % 5 - 2.0 for j in range(sk)]
        for options in ({"scale": 0.25}, {"softcap": 0.75}, _sinks(2), _alibi(2)):
            yield from (_case(sq, sk, band | options) for band in (_CAUSAL, {}))
        yield _case(sq, sk, _window(2) | {"sink_tokens": 2})
        yield _case(sq, sk, _window(3) | _sinks(2))
        for mask in (gaps, bias):
            yield from (Case(sq, sk, {"mask": mask} | cap) for cap in ({}, {"softcap": 0.75}))
    for options in (
        {"scale": 0.25, "softcap": 2.0},
        _sinks(4, 4),
        _alibi(4) | {"softcap": 0.75},
        _alibi(4) | {"scale": 0.25},
        _window(20) | {"sink_tokens": 4},
    ):
        yield _case(140, 140, _CAUSAL | options, heads=4, batch=2)


def _heads() -> Iterator[Case]:
    for sq, sk in ((1, 33), (17, 17)):
        for band in ({}, _CAUSAL):
            yield _case(sq, sk, band, heads=6)
            yield from (_case(sq, sk, band, dim=dim) for dim in (40, 72, 128))
        yield from (_case(sq, sk, _CAUSAL, dim=dim) for dim in (32, 96, 256))
        for heads, kv_heads in ((8, 1), (40, 8), (1, 1)):
            yield _case(sq, sk, _CAUSAL, heads=heads, kv_heads=kv_heads)


def _batches() -> Iterator[Case]:
    unequal: list[tuple[int, int, Options]] = [
        (1, 33, {"kv_len": [7, 33, 20]}),
        (3, 300, {"kv_len": [290, 3, 129]}),
        (1, 9, {"kv_len": [5, 0, 9]}),
        (9, 9, {"q_len": [4, 9, 1], "kv_len": [4, 9, 1]}),
        (70, 140, {"q_len": [1, 70, 0, 33], "kv_len": [140, 70, 6, 97]}),
    ]
    for band in ({}, _CAUSAL, _window(4)):
        yield from (_case(sq, sk, band, heads=4, batch=3) for sq, sk in ((1, 33), (17, 17)))
        for sq, sk, lengths in unequal:
            yield _case(sq, sk, band | lengths, heads=4, batch=len(lengths["kv_len"]))
    yield _case(2, 33, _CAUSAL | _alibi(2) | {"kv_len": [7, 33, 20]}, batch=3)
    yield _case(2, 17, _CAUSAL | {"alibi_slopes": [[0.5, 0.25], [0.125, 0.375]]}, batch=2)
    yield _case(1, 40, _CAUSAL, batch=35)
    yield _case(1, 40, _CAUSAL | {"kv_len": [1 + 7 * b % 40 for b in range(35)]}, batch=35)


def _extreme_inputs() -> Iterator[Case]:
    for sq, sk in ((1, 300), (150, 150)):
        for inputs in ("large scores", "very negative scores"):
            for options in ({}, _CAUSAL, _window(20), _CAUSAL | _sinks(2)):
                yield _case(sq, sk, options, inputs=inputs)
            yield _case(sq, sk, _CAUSAL | {"softcap": 5.0}, inputs=inputs)
        # These scores are below the -1e4 that some kernels use in place of minus infinity.
        yield _case(sq, sk, _CAUSAL | {"scale": 4.0}, inputs="very negative scores")
        yield _case(sq, sk, _CAUSAL, inputs="large dot products")
        yield _case(sq, sk, _CAUSAL, inputs="large values")
    yield _case(1, 4100, _CAUSAL, inputs="large scores")
    yield _case(1, 4100, _CAUSAL, inputs="very negative scores")
    yield from (_case(sq, 33, _CAUSAL, inputs="a NaN query") for sq in (1, 33))


def _layouts() -> Iterator[Case]:
    for layout in ("transposed", "sliced", "channel-strided", "mixed"):
        for sq, sk in ((1, 33), (70, 70)):
            yield _case(sq, sk, _CAUSAL, heads=4, batch=2, layout=layout)


def _long() -> Iterator[Case]:
    """Enough keys for split-KV in decode, and for many tiles in prefill."""
    yield from (_case(1, sk, {}) for sk in (1024, 4100))
    yield from (_case(1, sk, _CAUSAL) for sk in (600, 2049, 8200))
    for options in (_window(1500), _sinks(2, 8), _alibi(2, 1 / 16), {"softcap": 0.75}):
        yield _case(1, 4100, _CAUSAL | options)
    yield _case(1, 4100, _window(300) | {"sink_tokens": 4})
    yield _case(1, 4100, _window(300) | _sinks(2, 5))
    yield _case(4, 2050, _CAUSAL, heads=8, batch=2)
    yield _case(1, 4100, _CAUSAL | {"kv_len": [4097, 17, 1500]}, kv_heads=1, batch=3)
    yield _case(300, 1300, _CAUSAL | {"q_len": [1, 300], "kv_len": [1300, 777]}, batch=2)
    yield _case(130, 2200, {})
    yield _case(130, 2200, _CAUSAL)
    yield _case(1100, 1100, _window(520), heads=1, kv_heads=1)
    yield _case(2100, 2100, _CAUSAL, heads=1, kv_heads=1)


def _suits(case: Case, form: Form) -> bool:
    if form == "masked":
        is_plain = case.dim == 64 and case.sq < 2000  # the others add only time
        return is_plain and bool(case.options.keys() & {"left", "right", "kv_start", "kv_len"})
    if form == "paged" and case.sq > 1000:  # prefill into pages comes in chunks
        return False
    return form != "packed" or "mask" not in case.options


def _in_turn(case: Case, index: int, form: Form) -> bool:
    """bandattn's own convention has all four forms, and every case in each would take too long."""
    is_about_the_form = isinstance(case.options.get("kv_len"), list) or case.layout == "mixed"
    return form == "dense" or is_about_the_form or index % 11 == 2 * get_args(Form).index(form)


def sweep(convention: str = "") -> list[Case]:
    groups = [_edges, _padding_and_chunks, _score_modifications, _heads, _batches]
    groups += [_extreme_inputs, _layouts, _long]
    shared = [*_bands(_SMALL), *chain.from_iterable(group() for group in groups)]
    cases = [
        replace(case, form=form)
        for form in get_args(Form)
        for index, case in enumerate(shared)
        if _suits(case, form) and (convention != "bandattn" or _in_turn(case, index, form))
    ]
    cases += [*_bands(_SEVERAL_TILES), *_page_sizes()]
    return sorted(cases, key=lambda x: (x.is_long, len(x.stresses), x.batch * x.sq * x.sk))
