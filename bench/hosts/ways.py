"""Starts a program in each of the ways that bandattn gets into it, and checks that it did."""

import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

import bandattn

from ..llama.programs import ROOT, Command, launch

HOSTS = ROOT / "build/hosts"
THREADS = len(os.sched_getaffinity(0))
COPIED_FILE = Path(bandattn._core.__file__).with_name("libggml-cpu-bandattn.so")

Way = Literal["stock", "preload", "copy"]


@contextmanager
def installed(
    program: Path, way: Way, beside: str = "bin", file: Path = COPIED_FILE
) -> Iterator[Command]:
    """The command that starts a program of some PREFIX/bin. `beside` is where ggml searches."""
    if way != "copy":
        yield launch([program], way == "preload")
        return
    prefix = program.parents[1]
    with tempfile.TemporaryDirectory(dir=HOSTS) as folder:
        for part in {"bin", "lib"} & set(os.listdir(prefix)):
            shutil.copytree(prefix / part, Path(folder, part), symlinks=True, copy_function=os.link)
        shutil.copy(file, Path(folder, beside))
        yield [Path(folder, "bin", program.name)]


def check_log(log: str, way: Way) -> None:
    """Requires that bandattn ran and left nothing, or for stock that it was not there. A server's
    worker may be killed before its closing line, so the first lines are what counts."""
    said = re.findall(r"bandattn: .*", log)
    has_run = any(" is running attention" in line for line in said)
    has_left = any(re.search("leaving|not recognised|left [1-9]", line) for line in said)
    if said if way == "stock" else has_left or not has_run:
        raise RuntimeError(f"the {way} run went wrong: {said or log[-2000:]}")


def output_of(words: Sequence[object], way: Way) -> subprocess.CompletedProcess[str]:
    result = subprocess.run(list(map(str, words)), capture_output=True, text=True, errors="replace")
    if result.returncode:
        raise RuntimeError(f"{words} exited with {result.returncode}:\n{result.stderr[-2000:]}")
    check_log(result.stderr, way)
    return result
