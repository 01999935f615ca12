"""Random histories of an engine with a page pool, each step checked against a fresh computation."""

from dataclasses import dataclass, field

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule

import bandattn
from definition import define

HEADS, KV_HEADS, DIM, MAX_LENGTH, MAX_SEQUENCES = 4, 2, 8, 1200, 4
index = st.integers(0, MAX_SEQUENCES - 1)
has_sequences = precondition(lambda self: self.sequences)


@dataclass
class Sequence:
    history: np.ndarray = field(
        default_factory=lambda: np.empty((0, HEADS + 2 * KV_HEADS, DIM), np.float32)
    )
    pages: list = field(default_factory=list)


def split(tokens):
    return np.split(tokens, [HEADS, HEADS + KV_HEADS], axis=-2)


class Engine(RuleBasedStateMachine):
    @initialize(
        page=st.sampled_from([1, 5, 16]),
        window=st.sampled_from([None, 7, 520]),
        sink_tokens=st.sampled_from([0, 3]),
        invariant=st.booleans(),
    )
    def start(self, page, window, sink_tokens, invariant):
        self.rng = np.random.default_rng(0)
        self.page, self.invariant, self.sequences = page, invariant, []
        self.width = MAX_LENGTH // page
        self.pools = np.full(
            (2, MAX_SEQUENCES * self.width, page, KV_HEADS, DIM), np.nan, np.float16
        )
        self.options = {
            "causal": True,
            "window": window,
            "sink_tokens": sink_tokens,
            "sinks": np.arange(HEADS, dtype=np.float32),
            "align": "bottom_right",
        }

    def free_pages(self):
        free = np.ones(self.pools.shape[1], bool)
        free[[page for s in self.sequences for page in s.pages if page >= 0]] = False
        self.pools[:, free] = np.nan
        return list(self.rng.permutation(np.flatnonzero(free)))

    @precondition(lambda self: len(self.sequences) < MAX_SEQUENCES)
    @rule()
    def admit(self):
        self.sequences.append(Sequence())

    @has_sequences
    @rule(which=index)
    def evict(self, which):
        del self.sequences[which % len(self.sequences)]

    @precondition(lambda self: 0 < len(self.sequences) < MAX_SEQUENCES)
    @rule(which=index, share=st.floats(0, 1))
    def fork_a_prefix(self, which, share):
        """Whole pages are shared, and a partly filled one is copied."""
        parent = self.sequences[which % len(self.sequences)]
        length = int(share * len(parent.history))
        child = Sequence(parent.history[:length], parent.pages[: length // self.page])
        if filled := length % self.page:
            page = self.free_pages().pop()
            self.pools[:, page, :filled] = self.pools[:, parent.pages[len(child.pages)], :filled]
            child.pages.append(page)
        self.sequences.append(child)

    @has_sequences
    @rule()
    def decode(self):
        self.step([1] * len(self.sequences))

    @has_sequences
    @rule(which=index, chunk=st.sampled_from([2, 9, 70, 505]), others=st.integers(0, 1))
    def prefill_a_chunk(self, which, chunk, others):
        count = len(self.sequences)
        self.step([chunk if n == which % count else others for n in range(count)])

    def step(self, counts):
        free, at = self.free_pages(), [len(s.history) for s in self.sequences]
        table = np.full((len(counts), self.width), -1)
        for s, count, row in zip(self.sequences, counts, table, strict=True):
            shape = min(count, MAX_LENGTH - len(s.history)), *s.history.shape[1:]
            s.history = np.concatenate([s.history, self.rng.standard_normal(shape, np.float32)])
            while len(s.pages) * self.page < len(s.history):
                s.pages.append(free.pop())
            row[: len(s.pages)] = s.pages

        fresh = [s.history[first:] for s, first in zip(self.sequences, at, strict=True)]
        starts = np.cumsum([0, *map(len, fresh)])
        q, k, v = split(np.concatenate(fresh))
        bandattn.append(*self.pools, k, v, at=at, cu_seqlens=starts, block_table=table)
        out = bandattn.attention(
            q,
            *self.pools,
            cu_seqlens_q=starts,
            block_table=table,
            kv_len=[len(s.history) for s in self.sequences],
            invariant=self.invariant,
            **self.options,
        )
        for s, first, rows in zip(self.sequences, at, np.split(out, starts[1:-1]), strict=True):
            self.check(s.history[None], first, rows)

    def check(self, history, first, rows):
        q, k, v = split(history)
        k, v = k.astype(np.float16), v.astype(np.float16)
        np.testing.assert_allclose(
            rows, define(q[:, first:], k, v, **self.options)[0][0], atol=3e-6
        )
        skipped = 0 if self.invariant else first  # one whole prefill, or else the same chunk
        again = bandattn.attention(q[:, skipped:], k, v, invariant=self.invariant, **self.options)
        np.testing.assert_array_equal(rows, again[0, first - skipped :])


TestEngine = Engine.TestCase
TestEngine.settings = settings(max_examples=30, stateful_step_count=20)
