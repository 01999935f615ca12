"""Several processes on the loopback interface give one process's results."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import bandattn
from bandattn.distributed import balanced_layout

HANG_SECONDS = 900
HERE = Path(__file__).parent
ENVIRONMENT = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


@pytest.fixture
def start(tmp_path):
    processes = []

    def start(ranks, *task):
        for rank in range(ranks):
            command = [
                sys.executable,
                HERE / "distributed_ranks.py",
                tmp_path / "store",
                str(rank),
                str(ranks),
                *task,
            ]
            processes.append(subprocess.Popen(command, env=ENVIRONMENT))
        return processes

    yield start
    for process in processes:
        process.kill()
        process.wait()


@pytest.mark.parametrize("ranks", [pytest.param(2, marks=pytest.mark.slow), 4])
def test_results(start, ranks):
    assert [process.wait(HANG_SECONDS) for process in start(ranks, "results")] == [0] * ranks


@pytest.mark.parametrize("how", ["SIGKILL", "SIGSTOP"])
def test_a_lost_rank_is_an_error(start, how):
    for process in start(3, "lost_rank", how)[:-1]:
        assert process.wait(HANG_SECONDS) == 0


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
