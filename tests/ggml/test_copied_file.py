"""The file that is copied beside ggml's CPU back ends, on Linux and under Wine."""

import os
import re
import shutil
import subprocess
from dataclasses import replace

import pytest

from ggml.calls import random_call
from ggml.drivers import BUILD, PLUG_IN, ROOT, assert_same_bits, run, run_command, took_all
from ggml.test_operator import (
    first_call,
    in_mxfp4,
    is_within,
    plain_call,
    tolerance,
    weights_and_values,
    with_huge_heads,
    with_visible_padding_in_the_last_part,
)

FILE = PLUG_IN.with_name("libggml-cpu-bandattn.so")
DLL = ROOT / "build/windows/integrations/ggml/ggml-cpu-bandattn.dll"
WINDOWS_BUILD = ROOT / "build/ggml-windows"

# ggml's own thread pool spins, which is slow with more threads than cores.
CALLS = [replace(random_call(seed), threads=1 + seed % 2) for seed in range(40)]


@pytest.fixture
def folder(tmp_path):
    """ggml finds the variants in it. Its name is one that users have."""
    path = tmp_path / "llama cpp é"
    path.mkdir()
    for name in ("unsupported", "good", "best"):
        shutil.copy(BUILD / f"libggml-cpu-{name}.so", path)
    shutil.copy(FILE, path)
    return path


def run_in(folder, calls, *options, driver="registry", **environment):
    return run_command(calls, [BUILD / f"driver_{driver}", *options], [folder], environment)


def without_the_file(folder, calls, *options):
    (folder / FILE.name).unlink()
    result = run_in(folder, calls, *options)
    assert "bandattn: " not in result.stderr
    return result


def own_lines(result):
    return [line for line in result.stderr.splitlines() if not line.startswith("bandattn: ")]


@pytest.fixture(scope="module")
def preloaded():
    return run(CALLS).outputs


def test_it_has_the_bits_of_the_preload_and_ggml_loads_what_it_would(folder, preloaded):
    ours = run_in(folder, CALLS)
    assert ours.closing == took_all(len(CALLS))
    assert ours.stderr.count(" is running attention") == 1
    assert_same_bits(ours.outputs, preloaded)
    assert own_lines(ours) == own_lines(without_the_file(folder, []))
    assert "libggml-cpu-best.so" in ours.stderr


def test_a_build_with_one_back_end(tmp_path, preloaded):
    shutil.copy(BUILD / "libggml-cpu-pool.so", tmp_path / "libggml-cpu.so")
    shutil.copy(FILE, tmp_path)
    assert_same_bits(run_in(tmp_path, CALLS[:4]).outputs, preloaded[:4])


def test_a_back_end_that_is_linked_with_more_threads_than_cores(tmp_path, preloaded):
    shutil.copy(FILE, tmp_path)
    calls = [replace(call, threads=min(8 * os.cpu_count(), 512)) for call in CALLS]
    result = run_in(tmp_path, calls, driver="linked_registry")
    assert result.closing == took_all(len(CALLS))
    assert_same_bits(result.outputs, preloaded)


def test_several_back_ends_at_once(tmp_path, preloaded):
    shutil.copy(FILE, tmp_path)
    result = run_in(tmp_path, CALLS * 2, "-t", "3", driver="linked_registry")
    assert result.closing == took_all(2 * len(CALLS))
    assert_same_bits(result.outputs, preloaded * 2)


def test_a_graph_that_was_aborted_runs_again(folder, preloaded):
    result = run_in(folder, CALLS[:8], "-x")
    assert result.closing == took_all(8)
    assert_same_bits(result.outputs, preloaded[:8])


@pytest.mark.parametrize("other", ["the preload", "a second copy", "longer names"])
def test_beside(other, folder, preloaded):
    if other == "a second copy":
        shutil.copy(FILE, folder / "libggml-cpu-bandattn (1).so")
    preload = {"the preload": PLUG_IN, "longer names": BUILD / "liblong_names.so"}.get(other, "")
    result = run_in(folder, [*CALLS[:4], replace(CALLS[0], use_ref=True)], LD_PRELOAD=str(preload))
    assert result.closing.startswith("bandattn: took 4 attention calls and left 1 ")
    assert_same_bits(result.outputs[:4], preloaded[:4])


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: in_mxfp4("k"), "a KV cache of an unknown type"),
        (lambda: replace(plain_call(), use_ref=True), "ggml's reference path"),
        (lambda: replace(plain_call(), stray_param=5), "an unknown input or parameter"),
        (with_huge_heads, "the library refused: q has"),
        (with_visible_padding_in_the_last_part, "the library refused: block_table"),
    ],
)
def test_what_is_not_understood_is_left_to_ggml(make, reason, folder):
    calls = [replace(make(), threads=2)]
    ours = run_in(folder, calls)
    assert f"took 0 attention calls and left 1 to ggml (1: {reason}" in ours.closing
    assert_same_bits(ours.outputs, without_the_file(folder, calls).outputs)


def test_a_mask_that_the_graph_computes(folder):
    plain = first_call(lambda c: c.mask is not None and c.kv_rows is None and c.threads < 3)
    paged = first_call(lambda c: c.kv_rows is not None and c.threads < 3)
    ours = run_in(folder, [plain, paged], "-m")
    assert "took 1 attention calls and left 1 to ggml (1: kv_rows or their mask" in ours.closing
    stock = without_the_file(folder, [paged], "-m")
    assert_same_bits(ours.outputs, run([plain]).outputs + stock.outputs)


@pytest.mark.parametrize("fork", ["types", "layout", "node"])
def test_an_unrecognised_ggml_runs_as_without_it(fork, tmp_path):
    shutil.copy(BUILD / f"libggml-cpu-{fork}.so", tmp_path / "libggml-cpu.so")
    shutil.copy(FILE, tmp_path)
    ours, stock = run_in(tmp_path, CALLS[:4]), without_the_file(tmp_path, CALLS[:4])
    (line,) = re.findall("bandattn: .*", ours.stderr)
    assert "this ggml is not recognised and keeps its attention" in line
    assert own_lines(ours) == own_lines(stock)
    assert_same_bits(ours.outputs, stock.outputs)


def test_it_says_when_no_call_comes(folder, tmp_path):
    assert "or flash attention is off" in run_in(folder, []).closing
    softmax = [BUILD / "softmax", "masked"]
    said = subprocess.run(softmax, cwd=folder, capture_output=True, text=True, check=True).stderr
    assert said.count("since it runs without flash attention") == 1


def test_a_copy_in_the_wrong_folder_says_so(tmp_path):
    shutil.copy(FILE, tmp_path)
    (line,) = run_in(tmp_path, []).stderr.splitlines()
    assert "none of ggml's CPU back ends lies beside it: move it" in line


def test_it_exports_little_and_needs_only_the_system():
    def output(*command):
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    exported = output("nm", "-D", "--defined-only", "--format=just-symbols", FILE).split()
    assert exported == ["bandattn_ggml_back_end", "ggml_backend_score"]
    assert set(re.findall(r"NEEDED.*\[lib(\w+)", output("readelf", "-d", FILE))) <= {
        "c",
        "m",
        "dl",
        "pthread",
    }


@pytest.mark.windows
def test_the_dll_needs_only_what_windows_has():
    listing = subprocess.check_output(["x86_64-w64-mingw32-objdump", "-p", DLL], text=True)
    needed = re.findall(r"DLL Name: (\S+)", listing)
    assert needed
    assert all(re.match(r"(?i)kernel32|msvcrt|api-ms-win-crt-", name) for name in needed), needed


@pytest.mark.windows
def test_the_dll_under_wine(tmp_path):
    folder = tmp_path / "llama cpp"
    folder.mkdir()
    for file in [*WINDOWS_BUILD.glob("*.dll"), WINDOWS_BUILD / "driver_registry.exe", DLL]:
        shutil.copy(file, folder)
    calls = [*CALLS, replace(CALLS[1], use_ref=True)]
    command = ["wine", folder / "driver_registry.exe", "-x", "-t", "2"]
    ours = run_command(calls, command, [folder], {})
    assert ours.closing.startswith(f"bandattn: took {len(CALLS)} attention calls and left 2 ")
    for call, out in zip(calls, ours.outputs, strict=True):
        weights, values = weights_and_values(call)
        assert is_within(tolerance(call, weights, values), out, weights @ values)

    (folder / DLL.name).unlink()
    stock = run_command(calls[-2:], command, [folder], {})
    assert "bandattn: " not in stock.stderr
    assert_same_bits(ours.outputs[-1:], stock.outputs[-1:])
