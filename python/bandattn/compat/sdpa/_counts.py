"""The routes that are open, and their counts."""

import threading
from dataclasses import dataclass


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
