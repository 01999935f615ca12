"""The default context: its kernels and its threads."""

from dataclasses import dataclass, field

from . import _core


@dataclass(frozen=True)
class Info:
    isa: str
    """The instruction set in use: "portable", "avx2", "avx512", "amx" or "neon"."""
    num_threads: int
    threading: str
    """Whose threads they are: "openmp", shared with PyTorch, or "pthreads" for our own pool."""
    version: str
    gpu: str | None
    """The GPU back end in this build: "cuda", "hip" or None."""
    kernels: dict[str, str] = field(hash=False)
    """The CPU's kernels for each compute type, as in {"bf16": "avx512_bf16", ...}."""


def info() -> Info:
    """Say how calls run in this process."""
    return Info(*_core.info())


def set_num_threads(n: int) -> None:
    """Run on `n` threads. 0 restores the default: BANDATTN_NUM_THREADS, or else PyTorch's count, or
    without PyTorch, OMP_NUM_THREADS or the CPUs that the process may use."""
    _core.set_num_threads(n)
