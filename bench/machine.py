"""The hardware's ceilings, and the memory that a call takes."""

import ctypes
import platform
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import bandattn

from .timing import wait_until_idle

_ISAS = ["", "portable", "avx2", "avx512", "amx", "neon"]
_ceilings = ctypes.CDLL(str(Path(__file__).parents[1] / "build/release/bench/libbench_ceiling.so"))
_ceilings.bench_compute_ceiling.restype = _ceilings.bench_read_ceiling.restype = ctypes.c_double


def _rate(loop: Callable[..., float], *arguments: int | bytes) -> float:
    wait_until_idle()
    loop(*arguments)  # wakes the threads
    return loop(*arguments)


def compute_ceiling(dtype: str, threads: int, backward: bool = False) -> float:
    """FLOP/s of the multiply-add that the kernels for the type use."""
    kernels = bandattn.info().kernels
    is_int16 = kernels[dtype].endswith(("int16", "vnni"))  # which has no backward pass
    name = kernels["f32" if backward and is_int16 else dtype]
    return _rate(_ceilings.bench_compute_ceiling, name.encode(), threads)


def read_ceiling(threads: int) -> float:
    """The memory bandwidth of a streaming read, in bytes/s."""
    return _rate(_ceilings.bench_read_ceiling, _ISAS.index(bandattn.info().isa), threads)


def cpu_name() -> str:
    fields = dict(re.findall(r"^(.+?)\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    if "model name" not in fields:
        return platform.machine()
    return (
        f"{fields['model name']} (family {fields.get('cpu family')}, model {fields.get('model')})"
    )


def _status(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def peak_growth(run: Callable[[], Any]) -> tuple[Any, int]:
    """The result of a call, and the most bytes by which the process grew during it."""
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = _status("VmRSS")
    return run(), _status("VmHWM") - before
