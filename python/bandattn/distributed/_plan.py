"""Which keys travel where. Each rank asks the band what its queries see, and tells the others."""

import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from .. import key_ranges
from .._arrays import draw_seed
from .._types import BandOptions
from ._layout import Layout, places, total_length


def overlap(a: range, b: range) -> range:
    return range(max(a.start, b.start), min(a.stop, b.stop))


def _united(runs: Iterable[range]) -> list[range]:
    united: list[range] = []
    for run in sorted(filter(None, runs), key=lambda run: run.start):
        if united and run.start <= united[-1].stop:
            united[-1] = range(united[-1].start, max(united[-1].stop, run.stop))
        else:
            united.append(run)
    return united


def for_queries(options: dict[str, Any], run: range, place: slice) -> dict[str, Any]:
    ranges = options.get("key_range")
    own = None if ranges is None else torch.as_tensor(ranges)[:, place]
    return {**options, "q_offset": run.start, "key_range": own}


def _sight(options: dict[str, Any], batch: int, queries: int, length: int) -> list[int]:
    """The bounds of what any of the queries sees: of the keys, and of the sink tokens apart."""
    band = {name: options[name] for name in options if name in BandOptions.__annotations__}
    band = {name: x.cpu() if isinstance(x, Tensor) else x for name, x in band.items()}
    seen = key_ranges(queries, length, batch=batch, **band)
    bounds = []
    for lo, hi in ((seen.lo, seen.hi), (seen.sink_lo, seen.sink_hi)):
        bounds += [int(np.min(lo, where=lo < hi, initial=length)), int(np.max(hi, initial=0))]
    return bounds


@dataclass
class Plan:
    layout: Layout
    group: dist.ProcessGroup | None
    rank: int
    sights: list[list[list[range]]]
    """For each rank and each of its runs of queries, the runs of keys in sight."""
    options: dict[str, Any]
    """With the seed on which the ranks agreed."""

    def peer(self, distance: int) -> int:
        return (self.rank + distance) % len(self.layout)

    def needed(self, by: int, owner: int) -> list[range]:
        """The owner's keys that the other rank sees. Each run lies within one of the owner's."""
        seen = _united(chain(*self.sights[by]))
        return [part for run in self.layout[owner] for keys in seen if (part := overlap(run, keys))]

    def own_places(self, runs: Sequence[range]) -> list[slice]:
        """Where runs of this rank's keys lie in its tensors."""
        return [
            slice(place.start + part.start - held.start, place.start + part.stop - held.start)
            for part in runs
            for held, place in places(self.layout[self.rank])
            if part.start in held
        ]


def make_plan(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layout: Layout,
    group: dist.ProcessGroup | None,
    options: dict[str, Any],
) -> Plan:
    rank, ranks, length = dist.get_rank(group), dist.get_world_size(group), total_length(layout)
    if len(layout) != ranks:
        raise ValueError(f"layout has {len(layout)} ranks, and the group has {ranks}")
    count = sum(map(len, layout[rank]))
    for name, x in {"q": q, "k": k, "v": v}.items():
        if x.ndim != 4 or x.shape[1] != count:
            raise ValueError(
                f"{name} has shape {tuple(x.shape)}: rank {rank} of this layout must have "
                f"(B, {count}, heads, channels)"
            )
    sights = [
        _sight(for_queries(options, run, place), len(q), len(run), length)
        for run, place in places(layout[rank])
    ]
    sights += [[0] * 4] * (max(map(len, layout)) - len(sights))

    # A message of the wrong size would hang or corrupt a transfer, so the ranks compare first.
    shapes = [(x.shape[0], *x.shape[2:], x.dtype) for x in (q, k, v)]
    checksum = zlib.crc32(repr(([list(runs) for runs in layout], shapes)).encode())
    seed = options.get("seed")
    if seed is None:
        seed = draw_seed(q) if options.get("dropout") else 0
    own = torch.tensor(
        [checksum, (int(seed) + 2**63) % 2**64 - 2**63, *chain(*sights)], device=q.device
    )
    gathered = [torch.empty_like(own) for _ in range(ranks)]
    dist.all_gather(gathered, own, group)
    rows = torch.stack(gathered).tolist()
    if differing := [n for n, row in enumerate(rows) if row[0] != checksum]:
        raise ValueError(
            f"ranks {differing} differ from rank {rank} in the layout, or in the types or sizes of "
            "q, k and v: only the number of tokens may differ"
        )
    seen = [
        [
            _united([range(*row[at : at + 2]), range(*row[at + 2 : at + 4])])
            for at in range(2, len(row), 4)
        ]
        for row in rows
    ]
    return Plan(layout, group, rank, seen, {**options, "seed": rows[0][1]})
