import gc
from functools import partial

import pytest
import torch
from hypothesis import settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=150
)
settings.load_profile("seeded")


def _on_a_large_stack(function):
    """CPython maps a 16 KiB chunk of its stack whenever a call crosses into it, and unmaps it on
    return: half a million times in the compiler's tests. This frame's chunk has 1 MiB to spare."""
    return function()


_on_a_large_stack.__code__ = _on_a_large_stack.__code__.replace(co_stacksize=2**17)


def pytest_runtest_setup(item):
    item.runtest = partial(_on_a_large_stack, item.runtest)


@pytest.fixture(autouse=True, scope="module")
def _frozen_imports():
    """Continuous batching and pytest ask for full collections, which then skip what is imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _seeded_torch():
    torch.manual_seed(0)


@pytest.fixture
def one_thread(monkeypatch):
    """For thousands of tiny operations, while other tests run beside them."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    yield
    torch.set_num_threads(before)


@pytest.fixture
def forbid_dense_masks(monkeypatch):
    from transformers import masking_utils

    def refuse(*args, **kwargs):
        raise AssertionError("a dense mask was built")

    return lambda: [
        monkeypatch.setattr(masking_utils, n, refuse) for n in ("sdpa_mask", "eager_mask")
    ]
