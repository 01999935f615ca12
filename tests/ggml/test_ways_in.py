"""Each way of getting the plug-in into ggml, and the line that says whether it worked."""

import os
import signal
import subprocess
import sys
from dataclasses import replace
from functools import partial

import pytest

from ggml.calls import random_call, write
from ggml.drivers import BUILD, PLUG_IN, ROOT, assert_same_bits, closing_line, run, took_all

# ggml's own thread pool spins, which is slow with more threads than cores.
CALLS = [replace(random_call(seed), threads=1 + seed % 2) for seed in range(6)]
ONE_LEFT = [*CALLS, replace(CALLS[1], use_ref=True)]
RUNNER = [sys.executable, "-I", "-S", ROOT / "python/bandattn/_run.py", PLUG_IN]


@pytest.fixture(scope="module")
def preloaded():
    return run(ONE_LEFT)


@pytest.mark.parametrize("driver", ["wrapped", "edited"])
def test_linked_in(driver, preloaded):
    result = run(ONE_LEFT, driver, preload=False)
    assert result.closing == preloaded.closing
    assert result.closing.startswith("bandattn: took 6 attention calls and left 1 ")
    assert_same_bits(result.outputs, preloaded.outputs)


def test_back_ends_that_are_opened_and_closed(preloaded):
    """One has OpenMP's barrier and one its own, so taking the other's would go wrong."""
    result = run(ONE_LEFT, "dlopen", back_ends=["ggml-cpu-pool", "ggml-cpu"] * 2)
    assert result.closing.startswith("bandattn: took 24 attention calls and left 4 ")
    assert_same_bits(result.outputs, preloaded.outputs * 4)


@pytest.mark.parametrize(
    ("fork", "mismatch"),
    [
        ("node", "its flash-attention nodes have another layout"),
        ("types", "its types have other numbers"),
        ("layout", "its tensors have another layout"),
    ],
)
def test_an_unrecognised_ggml_keeps_its_attention(fork, mismatch):
    ours = run(CALLS, "dlopen", back_ends=[f"ggml-cpu-{fork}"])
    first, closing = ours.stderr.splitlines()
    assert first.startswith(
        f"bandattn: this ggml is not recognised and keeps its attention: {mismatch}. llama.cpp b"
    )
    assert closing.endswith(
        "took 0 attention calls and left 6 to ggml (6: an unknown version of ggml)"
    )
    assert_same_bits(ours.outputs, run(CALLS, preload=False).outputs)


def test_tensors_with_longer_names(preloaded):
    result = run(CALLS, LD_PRELOAD=f"{BUILD / 'liblong_names.so'} {PLUG_IN}")
    assert result.closing == took_all(len(CALLS))
    assert_same_bits(result.outputs, preloaded.outputs[:6])


def test_each_back_end_is_checked_on_its_own(preloaded):
    result = run(CALLS, "dlopen", back_ends=["ggml-cpu-types", "ggml-cpu-pool"])
    assert "took 6 attention calls and left 6 " in result.stderr
    assert_same_bits(result.outputs[6:], preloaded.outputs[:6])


@pytest.mark.parametrize("scope", ["RTLD_LOCAL", "RTLD_GLOBAL"])
def test_an_older_operator_gets_all_its_arguments(scope):
    code = f"""
import ctypes
compute = ctypes.CDLL({str(BUILD / "libsix_arguments.so")!r}, ctypes.{scope}).ggml_graph_compute
compute.restype = ctypes.c_bool
assert compute()
"""
    result = subprocess.run([*RUNNER, sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "not recognised" in result.stderr


def test_a_forked_child_does_not_report_its_parents_calls():
    assert run(CALLS, "shared", "-e", "fork").closing == took_all(len(CALLS))


@pytest.fixture
def files(tmp_path):
    write(CALLS, tmp_path / "calls")
    return [tmp_path / "calls", tmp_path / "outputs"]


def report(*command):
    said = subprocess.run([*RUNNER, *command], capture_output=True, text=True, check=True).stderr
    assert said.count(" is running attention") <= 1
    return closing_line(said)


@pytest.mark.parametrize("ending", ["return", "_exit", "fork"])
@pytest.mark.parametrize("driver", ["shared", "wrapped"])
def test_the_runner_adds_up_the_processes_of_a_script(driver, ending, files):
    command = [BUILD / f"driver_{driver}", "-e", ending, *files]
    assert report("sh", "-c", '"$@" && ls / && "$@"', "sh", *command) == took_all(2 * len(CALLS))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_the_runner_reports_a_server_that_a_signal_ends(number, send, files):
    with subprocess.Popen(
        [*RUNNER, BUILD / "driver_shared", "-e", "pause", *files],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        process_group=0,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as runner:
        assert runner.stdout.readline() == "ready\n"
        assert " is running attention" in runner.stderr.readline()  # before it ends
        send(runner.pid, number)
        assert closing_line(runner.stderr.read()) == took_all(len(CALLS))
    assert runner.returncode == -number


def test_the_likely_cause_when_no_call_comes(files, tmp_path):
    warning = "bandattn: warning: took 0 attention calls. No libggml-cpu was seen"
    assert report(BUILD / "driver_static", *files).startswith(warning)

    write([], files[0])
    assert "or flash attention is off" in report(BUILD / "driver_shared", *files)

    gpu = tmp_path / "libggml-cuda.so"
    gpu.symlink_to(BUILD / "libsix_arguments.so")
    load = f"import ctypes; ctypes.CDLL({str(gpu)!r})"
    devices = "nvidiactl", "kfd", "dxg", "dri/renderD128"
    has_gpu = any(os.access(f"/dev/{name}", os.R_OK | os.W_OK) for name in devices)
    assert ("GPU" in report(sys.executable, "-c", load)) == has_gpu


@pytest.mark.parametrize(
    ("program", "hint"),
    [
        ("llama-server", "pass -fa on"),
        ("llama-bench", "pass -fa 1"),
        ("ollama", "in Ollama 0.12 or later, set OLLAMA_FLASH_ATTENTION=1"),
        ("python3.11", "in llama-cpp-python, pass flash_attn=True to Llama"),
        ("other", "turn it on in the program's settings"),
    ],
)
def test_attention_without_flash_attention_is_named_at_once(program, hint, tmp_path):
    (tmp_path / program).symlink_to(BUILD / "softmax")
    environment = {"LD_PRELOAD": str(PLUG_IN)}
    run_it = partial(
        subprocess.run, cwd=tmp_path, env=environment, capture_output=True, text=True, check=True
    )
    assert run_it([tmp_path / program]).stderr == ""
    assert run_it([tmp_path / program, "masked"]).stderr.splitlines() == [
        f"bandattn: leaving attention to ggml, since it runs without flash attention: {hint}",
        "bandattn: warning: took 0 attention calls and left 0 to ggml. "
        f"Attention ran without flash attention: {hint}.",
    ]
