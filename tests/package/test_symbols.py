"""A profile of the release build names the instruction set of every kernel function."""

import re
import subprocess
from pathlib import Path

OBJECTS = Path(__file__).parents[2] / "build/release/CMakeFiles"


def test_kernel_functions_name_their_instruction_set():
    objects = list(OBJECTS.glob("bandattn_*.dir/src/cpu/kernels/**/*.o"))
    assert objects
    for path in objects:
        isa = path.relative_to(OBJECTS).parts[0].removesuffix(".dir").removeprefix("bandattn_")
        symbols = subprocess.run(["nm", path], capture_output=True, text=True, check=True).stdout
        functions = re.findall(r" [tT] (\w+)", symbols)
        assert functions
        # Helpers from src/core start with ba_, and are the same code in every kernel.
        assert not [f for f in functions if not f.endswith(isa) and not f.startswith("ba_")], path
