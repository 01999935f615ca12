"""Real programs on real models give the same answers with bandattn, which takes every call."""

import re
import subprocess
from pydoc_data.topics import topics

import pytest
from bench.hosts import ollama, whisper
from bench.hosts.ways import HOSTS, THREADS, installed, output_of
from bench.llama.answers import PASSWORDS, password_prompt
from bench.llama.perplexity import TOLERANCE
from bench.llama.programs import MODEL, ROOT, convert_model

slow = pytest.mark.slow
DLL = ROOT / "build/windows/integrations/ggml/ggml-cpu-bandattn.dll"


@pytest.fixture(scope="module", autouse=True)
def _model():
    try:
        convert_model()
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")


@pytest.mark.parametrize("engine", ollama.ENGINES)
def test_ollama(engine):
    answers = {}
    for way in ("stock", "preload", "copy"):
        with ollama.server(way, engine) as generate:
            answers[way] = [generate(password_prompt(n), 3)["response"] for n in (0, 2)]
    assert [answer.split('"')[0] for answer in answers["stock"]] == [PASSWORDS[0], PASSWORDS[2]]
    assert answers["preload"] == answers["copy"] == answers["stock"]


@slow
def test_whisper_cpp():
    whisper.write_files()
    stock, preload, copy = (whisper.transcribe(way)[0] for way in ("stock", "preload", "copy"))
    assert "walked to the river" in stock
    assert preload == copy == stock


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "help.txt"
    path.write_text("".join(topics.values())[:60_000], encoding="utf-8")
    return path


def perplexity(command, way, text, *options):
    sizes = ["-c", 256, "-b", 512, "--chunks", 6]
    result = output_of([*command, "-m", MODEL, "-f", text, "-t", THREADS, *sizes, *options], way)
    (value,) = re.findall(r"Final estimate: PPL = ([\d.]+)", result.stdout + result.stderr)
    return float(value)


@slow
@pytest.mark.parametrize(
    ("build", "options"),
    [
        ("llama.cpp-6191", ["-fa"]),
        ("llama.cpp-6999", []),
        ("llama.cpp-9222", []),
        ("llama-linux", []),
        ("llama-linux", ["--kv-unified", "-ctk", "q8_0", "-ctv", "q8_0"]),
    ],
)
def test_llama_cpp(build, options, text):
    found = {}
    searches_its_folder = build != "llama.cpp-9222"  # it does not, once a back end is linked
    for way in ("stock", "preload", *["copy"] * searches_its_folder):
        with installed(HOSTS / build / "bin/llama-perplexity", way) as command:
            found[way] = perplexity(command, way, text, *options)
    print(found)
    assert found.get("copy", found["preload"]) == found["preload"]
    assert found["preload"] == pytest.approx(found["stock"], rel=TOLERANCE)


@slow
def test_llama_cpp_under_wine(text):
    found = {}
    for way in ("stock", "copy"):
        with installed(HOSTS / "llama-windows/bin/llama-perplexity.exe", way, file=DLL) as command:
            found[way] = perplexity(["setarch", "-R", "wine", *command], way, text)
    print(found)
    assert found["copy"] == pytest.approx(found["stock"], rel=TOLERANCE)


@slow
@pytest.mark.parametrize(
    ("way", "cases", "least"), [("preload", ".", 5700), ("copy", "hsk=72,", 100)]
)
def test_ggmls_own_tests_of_the_operator(way, cases, least):
    """They compare each case with ggml's reference path, which is the one reason to leave a call
    that has a type of -ctk. A few cases have q1_0 or q2_0, which only weights can have."""
    with installed(HOSTS / "llama-linux/bin/test-backend-ops", way) as command:
        words = [*command, "-b", "CPU", "-o", "FLASH_ATTN_EXT", "-p", cases]
        result = subprocess.run(words, capture_output=True, text=True, errors="replace")
    assert result.returncode == 0, result.stdout[-2000:]
    cases_of_weight_types = re.findall(r"FLASH_ATTN_EXT.*type_[KV]=q[12]_0", result.stdout)
    ((taken, reasons),) = re.findall(r"bandattn: took (\d+) .* to ggml \((.*)\)", result.stderr)
    print(taken, reasons)
    assert int(taken) > least
    left = {reason: int(n) for n, reason in re.findall(r"(\d+): ([^;]+)", reasons)}
    assert left.pop("ggml's reference path was asked for")
    assert left.pop("a KV cache of an unknown type", 0) == len(cases_of_weight_types)
    assert not left


@slow
@pytest.mark.parametrize("way", ["preload", "copy"])
@pytest.mark.parametrize(
    ("operator", "name"), [("GATED_DELTA_NET", "delta rule"), ("LIGHTNING_INDEXER", "indexer")]
)
def test_ggmls_own_tests_of_the_other_operators(way, operator, name):
    with installed(HOSTS / "llama-linux/bin/test-backend-ops", way) as command:
        words = [*command, "-b", "CPU", "-o", operator]
        result = subprocess.run(words, capture_output=True, text=True, errors="replace")
    assert result.returncode == 0, result.stdout[-2000:]
    (left,) = re.findall(r"left (\d+) to ggml \(\1: ggml's reference path", result.stderr)
    assert f"the {name} made {left} of our calls" in result.stderr
    assert int(left) > 50
