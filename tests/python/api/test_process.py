"""Threads, forks, the environment and memory."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import bandattn
from definition import ramp


def run(code, **environment):
    result = subprocess.run(
        [sys.executable, "-c", code],
        env=os.environ | environment,
        cwd=Path(__file__).parents[1],
        capture_output=True,
        text=True,
        timeout=900,  # only a hang takes this long
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


def test_numpy_is_enough():
    code = "import sys, bandattn, definition; bandattn.attention(*definition.ramp(1, 2));"
    assert run(code + "print('torch' in sys.modules)") == "False"


def test_the_environment_caps_the_kernels():
    code = "import bandattn; i = bandattn.info(); print(i.isa, i.num_threads, i.kernels)"
    kernels = dict.fromkeys(("f32", "f16", "bf16"), "portable")
    assert run(code, BANDATTN_ISA="portable", BANDATTN_NUM_THREADS="3") == f"portable 3 {kernels}"


def test_thread_counts():
    before = torch.get_num_threads()
    try:
        bandattn.set_num_threads(5)
        assert bandattn.info().num_threads == 5
        bandattn.set_num_threads(0)
        torch.set_num_threads(3)
        if bandattn.info().threading == "openmp" and "BANDATTN_NUM_THREADS" not in os.environ:
            assert bandattn.info().num_threads == 3
    finally:
        bandattn.set_num_threads(0)
        torch.set_num_threads(before)


def test_calls_from_several_threads():
    arrays = ramp(256, 256)
    with ThreadPoolExecutor(4) as pool:
        for out in pool.map(lambda _: bandattn.attention(*arrays, causal=True), range(16)):
            assert np.array_equal(out[0, :, 0, 0], np.arange(256) / 2 + 1)


def test_a_call_releases_the_gil():
    """With no forced switches, the other thread can run only while a call has released the GIL. If
    no call does, the loop never ends."""
    code = """
import sys, threading, bandattn, definition
q, k, v = definition.ramp(256, 256)
gate, ran = threading.Event(), []
threading.Thread(target=lambda: ran.append(gate.wait())).start()
sys.setswitchinterval(3600)
gate.set()
while not ran:
    bandattn.attention(q, k, v)
print(*ran)
"""
    assert run(code).split() == ["True"]


def test_a_child_forked_after_torch_started_threads():
    code = """
import os, signal, torch, bandattn, definition
bandattn.set_num_threads(2)
torch.ones(2000, 2000).exp()
if not os.fork():
    signal.alarm(600)
    os._exit(int(bandattn.attention(*definition.ramp(256, 256), causal=True)[0, 254, 0, 0]))
print(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    assert run(code) == "128"


def test_a_child_that_first_imports_us_after_such_a_fork():
    code = """
import os, signal, torch
torch.set_num_threads(2)
torch.ones(2000, 2000).exp()
if not os.fork():
    signal.alarm(600)
    import bandattn, definition
    os._exit(int(bandattn.attention(*definition.ramp(256, 256), causal=True)[0, 254, 0, 0]))
print(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    assert run(code) == "128"


@pytest.mark.parametrize(
    ("host", "earlier_counts", "count", "stack"),
    [
        ("numpy", [], 200, "8M"),
        ("torch", [], 200, "8M"),
        ("torch", [32, 2], 32, "8M"),
        ("torch", [], 4, " 1 g"),
    ],
)
def test_threads_that_cannot_start(host, earlier_counts, count, stack):
    """The address space has room for the workspace and a few stacks, but not for all."""
    code = f"""
import {host}, os, re, resource, bandattn, definition
arrays, tasks = definition.ramp(4096, 256), len(os.listdir("/proc/self/task"))
for count in {earlier_counts}:
    bandattn.set_num_threads(count)
    bandattn.attention(*arrays)
while len(os.listdir("/proc/self/task")) > tasks + 1:  # until the threads left out have ended
    os.sched_yield()
size = int(re.search(r"VmSize:\\s+(\\d+)", open("/proc/self/status").read())[1]) << 10
bandattn.set_num_threads({count})
resource.setrlimit(resource.RLIMIT_AS, (size + ({count} + 56 << 20),) * 2)
print(bandattn.attention(*arrays)[0, -1, 0, 0])
"""
    assert run(code, OMP_STACKSIZE=stack) == "128.5"


def test_openmp_is_used_once_the_host_has_loaded_it():
    code = "import bandattn; a = bandattn.info().threading; import torch;"
    assert run(code + "print(a, bandattn.info().threading)") == "pthreads openmp"


def test_the_default_count_without_torch():
    code = "import bandattn; print(bandattn.info().num_threads)"
    unset = {"BANDATTN_NUM_THREADS": "", "OMP_NUM_THREADS": ""}
    one_cpu = "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]);"
    assert run(one_cpu + code, **unset) == "1"
    assert run(code, **unset | {"OMP_NUM_THREADS": "7"}) == "7"


@pytest.mark.parametrize(("function", "keys"), [("attention", 2**30), ("reference", 2**20)])
def test_ctrl_c_ends_a_call_that_would_take_days(function, keys):
    """A handler that does not raise lets the call go on."""
    code = f"""
import signal, numpy as np, bandattn
q, k = (np.broadcast_to(np.float32(1), (1, n, 1, 64)) for n in (2**20, {keys}))
ticks = []
def tick(*_):
    ticks.append(1)
    if len(ticks) == 3:
        signal.raise_signal(signal.SIGINT)
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGALRM, tick)
signal.setitimer(signal.ITIMER_REAL, 0.2, 0.2)
try:
    bandattn.{function}(q, k, k)
except KeyboardInterrupt:
    signal.setitimer(signal.ITIMER_REAL, 0)
    print(bandattn.attention(q[:, :512], k[:, :512], k[:, :512]).min())
"""
    assert run(code) == "1.0"


def test_memory_at_131072_keys():
    code = """
import re, numpy as np, bandattn
def peak(): return int(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1])
q, out, k = (np.ones((1, n, h, 128), np.float16) for n, h in ((256, 4), (256, 4), (131072, 1)))
before = peak()
bandattn.attention(q, k, k, causal=True, align="bottom_right", out=out)
print(peak() - before, out.min(), out.max())
"""
    kib, low, high = map(float, run(code, BANDATTN_NUM_THREADS="2").split())
    assert kib < 2 * 32 * 1024
    assert low == high == 1
