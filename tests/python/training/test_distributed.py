"""Several processes on the loopback interface give one process's results."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

import bandattn
from bandattn.distributed import balanced_layout

HANG_SECONDS = 900
HERE = Path(__file__).parent
ENVIRONMENT = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


def exit_statuses(ranks, folder, *task):
    command = [sys.executable, HERE / "distributed_ranks.py", str(ranks), folder / "store", *task]
    with subprocess.Popen(
        command, env=ENVIRONMENT, stdout=subprocess.PIPE, start_new_session=True
    ) as process:
        try:
            return [int(word) for word in process.communicate(timeout=HANG_SECONDS)[0].split()]
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@pytest.mark.parametrize("ranks", [2, 4])
def test_results(ranks, tmp_path):
    assert exit_statuses(ranks, tmp_path, "results") == [0] * ranks


@pytest.mark.parametrize("how", ["SIGKILL", "SIGSTOP"])
def test_a_lost_rank_is_an_error(how, tmp_path):
    assert exit_statuses(3, tmp_path, "lost_rank", how) == [0, 0]


def test_the_balanced_layout_evens_out_causal_work():
    seen = bandattn.key_ranges(800, 800, causal=True).hi[0]
    assert len({sum(seen[run].sum() for run in runs) for runs in balanced_layout(800, 4)}) == 1


@pytest.mark.slow
def test_the_example_under_torchrun():
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
        HERE.parents[2] / "examples" / "ring.py",
    ]
    result = subprocess.run(
        command, env=ENVIRONMENT, capture_output=True, text=True, timeout=HANG_SECONDS
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("match one process's") == 2
