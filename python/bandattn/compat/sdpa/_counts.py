"""A route's counts. The extension keeps the totals, since its own kernels add to them."""

from ... import _core


class Calls:
    """The forward calls so far, since a route opened and until it closed."""

    def __init__(self) -> None:
        self._first = _core.route_counts()
        self._last: dict[str, int] | None = None

    def _count(self, name: str) -> int:
        return (self._last or _core.route_counts())[name] - self._first[name]

    @property
    def routed(self) -> int:
        """Those that ran on bandattn."""
        return self._count("routed")

    @property
    def passed(self) -> int:
        """Those that were left to PyTorch."""
        return self._count("passed")

    def stop(self) -> None:
        self._last = self._last or _core.route_counts()

    def __repr__(self) -> str:
        return f"Calls(routed={self.routed}, passed={self.passed})"


def count(why_left: str | None) -> None:
    """A forward call, which ran on us unless there is a reason."""
    _core.count_call(why_left)


def counted_by_thread() -> int:
    return _core.route_counts()["by_thread"]
