"""The stock llama.cpp that `make bench-llama` builds, and its model."""

import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
SOURCE = ROOT / "build/ggml-source"  # of llama-cpp-python
BIN = ROOT / "build/llama/bin"
MODEL_NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODEL = ROOT / "build/models/SmolLM2-135M-Instruct-q8_0.gguf"

Command = list[str | Path]


def convert_model() -> None:
    if MODEL.exists():
        return
    from huggingface_hub import snapshot_download

    folder = snapshot_download(MODEL_NAME, allow_patterns=["*.json", "*.safetensors", "*.txt"])
    converter = SOURCE / "vendor/llama.cpp/convert_hf_to_gguf.py"
    MODEL.parent.mkdir(exist_ok=True)
    partial = MODEL.with_suffix(".tmp")
    run([sys.executable, converter, folder, "--outtype", "q8_0", "--outfile", partial], ours=False)
    partial.rename(MODEL)


def command(program: str, threads: int, *options: object, model: Path = MODEL) -> Command:
    return [BIN / program, "-m", model, "-t", str(threads), *map(str, options)]


def launch(words: Command, ours: bool) -> Command:
    return [sys.executable, "-m", "bandattn", "run", "--", *words] if ours else words


def check_log(log: str, status: int, ours: bool) -> None:
    """Requires a clean exit, and that bandattn took every call if it is ours and else none."""
    took_all = re.search(r"bandattn: took [1-9]\d* attention calls and left 0 ", log)
    if status or (not took_all if ours else "bandattn: " in log):
        side = "our" if ours else "the stock"
        raise SystemExit(f"{log[-2000:]}\n{side} run went wrong, and exited with {status}")


def run(words: Command, ours: bool) -> subprocess.CompletedProcess[str]:
    result = subprocess.run(launch(words, ours), capture_output=True, text=True, errors="replace")
    check_log(result.stderr, result.returncode, ours)
    return result
