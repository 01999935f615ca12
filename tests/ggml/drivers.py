"""Runs calls in the programs that `make test-ggml` builds."""

import os
import re
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ggml.calls import Call, read_outputs, write

ROOT = Path(__file__).parents[2]
BUILD = ROOT / "build/ggml-tests"
PLUG_IN = ROOT / os.environ.get("PLUG_IN_DIR", "build/release/integrations/ggml")
PLUG_IN /= "libbandattn_ggml.so"


@dataclass
class Result:
    outputs: list[np.ndarray]
    stdout: str
    stderr: str

    @property
    def closing(self) -> str:
        return closing_line(self.stderr)


def closing_line(stderr: str) -> str:
    """Without its time, which must be there if a call was taken. It is empty if there is none."""
    found = re.findall(r"^bandattn: (?:warning: )?took .*", stderr, re.MULTILINE)
    assert len(found) <= 1, stderr
    line, times = re.subn(r"; ours ran for \d+\.\d{3} s$", "", "".join(found))
    assert times == line.startswith("bandattn: took"), stderr
    return line


def run_command(
    calls: list[Call],
    command: Sequence[str | Path],
    places: Sequence[Path],
    environment: Mapping[str, str],
    repeats: int = 1,
) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        inputs, outputs = Path(folder, "calls"), Path(folder, "outputs")
        write(calls, inputs)
        process = subprocess.run(
            [*command, inputs, outputs, *places],
            # There may be more threads than cores, so they must not spin.
            env=os.environ | {"OMP_WAIT_POLICY": "passive", **environment},
            capture_output=True,
            text=True,
            timeout=600,  # threads that disagree hang at a barrier
        )
        assert process.returncode == 0, process.stderr
        results = read_outputs(calls * repeats, outputs)
    return Result(results, process.stdout, process.stderr)


def run(
    calls: list[Call],
    driver: str = "shared",
    *options: str,
    preload: bool = True,
    back_ends: Sequence[str] = (),
    **environment: str,
) -> Result:
    environment = {"LD_PRELOAD": str(PLUG_IN) if preload else ""} | environment
    libraries = [BUILD / f"lib{name}.so" for name in back_ends]
    command = [BUILD / f"driver_{driver}", *options]
    return run_command(calls, command, libraries, environment, max(len(back_ends), 1))


def took_all(count: int) -> str:
    return f"bandattn: took {count} attention calls and left 0 to ggml"


def assert_same_bits(ours: list[np.ndarray], theirs: list[np.ndarray]) -> None:
    different = [a.tobytes() != b.tobytes() for a, b in zip(ours, theirs, strict=True)]
    assert not any(different), f"calls {np.flatnonzero(different)} differ"
