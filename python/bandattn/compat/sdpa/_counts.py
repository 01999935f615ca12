"""The routes that are open, and their counts."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from torch import Tensor

from ..._torch_private import is_fake


@dataclass
class Calls:
    routed: int = 0
    """Forward calls that ran on bandattn."""
    passed: int = 0
    """Forward calls that were left to PyTorch."""


class _ThisThread(threading.local):
    counted = 0


open_routes: list[Calls] = []
this_thread = _ThisThread()


def count(routed: bool) -> None:
    this_thread.counted += 1
    for calls in open_routes.copy():  # another thread may close one meanwhile
        calls.routed += routed
        calls.passed += not routed


@contextmanager
def passed_unless_counted(query: Tensor) -> Iterator[None]:
    """Around a call of PyTorch's that may come to one of our kernels. Tracing is not a call."""
    counted = this_thread.counted
    yield
    if this_thread.counted == counted and not is_fake(query):
        count(routed=False)
