"""Checks the CUDA build's machine code, and that the library loads without a driver."""

import ctypes
import os
import re
import subprocess
from functools import cache
from importlib.metadata import files
from pathlib import Path

import pytest
from kernel_names import ALL, KERNELS, Kernel, matrix_kernel
from loops import interior_loop

BUILD = Path(__file__).parents[2] / "build" / "cuda"
LIBRARY = BUILD / "libbandattn.so"
ARCHITECTURES = ["sm_90"] if os.environ.get("QUICK") else ["sm_80", "sm_89", "sm_90"]


def tool(name):
    """Finds a tool in NVIDIA's wheels, since not every toolkit has them."""
    return next(path.locate() for path in files(f"nvidia-cuda-{name}") if path.name == name)


@cache
def machine_code(architecture):
    command = [tool("cuobjdump"), "-sass", "-arch", architecture, LIBRARY]
    environment = {"NVDISASM_PATH": tool("nvdisasm").parent}
    listing = subprocess.check_output(command, text=True, env=environment)
    functions = {matrix_kernel(code): code for code in listing.split("Function : ")[1:]}
    del functions[None]
    return functions


def opcodes_of_interior_loop(code, products):
    lines = {int(at, 16): text for at, text in re.findall(r"/\*(\w{4,})\*/\s+(.*?) ?;", code)}
    branches = [
        (at, int(found[1], 16))
        for at, text in lines.items()
        if (found := re.search(r"\bBRA\b.* 0x(\w+)$", text))
    ]
    loop = interior_loop(lines, branches, "HMMA", products)
    return [re.match(r"(?:@\S+ +)?(\w+)", text)[1] for text in loop]


def test_no_spills_at_head_sizes_64_and_128():
    """The plain forward kernel has twice the rows, and spills, mostly outside its interior loop."""
    reports = "".join(path.read_text() for path in BUILD.glob("ptxas/*.txt"))
    pattern = (
        r"entry function '(\w+)' for '(\w+)'.*?(\d+) bytes spill stores, (\d+) bytes spill loads"
    )
    spills = {
        (kernel, architecture): int(stores) + int(loads)
        for name, architecture, stores, loads in re.findall(pattern, reports, re.DOTALL)
        if (kernel := matrix_kernel(name))
    }
    assert spills.keys() == {(kernel, name) for kernel in ALL for name in ARCHITECTURES}
    spilling = {kernel for (kernel, _), count in spills.items() if count and kernel.width <= 128}
    assert {(x.name, x.variant) for x in spilling} <= {("attention_forward", "plain")}


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_tensor_core_instructions(architecture):
    functions = machine_code(architecture)
    assert functions.keys() == ALL
    for kernel, code in functions.items():
        assert ("HMMA.16816.F32.BF16 " if kernel.dtype == "bf16" else "HMMA.16816.F32 ") in code
        assert "LDSM" in code
        assert "LDGSTS" in code


@pytest.mark.parametrize("dtype", ["bf16", "f16"])
@pytest.mark.parametrize(("name", "products"), list(zip(KERNELS, (256, 96, 128), strict=True)))
def test_the_interior_loop_is_lean(name, products, dtype, capsys):
    code = machine_code("sm_90")[Kernel(name, dtype, 128, "plain")]
    opcodes = opcodes_of_interior_loop(code, products)
    mma, loads = opcodes.count("HMMA"), opcodes.count("LDSM")
    spills = opcodes.count("LDL") + opcodes.count("STL")
    with capsys.disabled():
        print(f"\n{name} {dtype}: {len(opcodes)} in all, {mma} HMMA, {loads} LDSM, {spills} spills")
    assert spills <= (16 if name == "attention_forward" else 0)
    if name == "attention_forward":
        assert len(opcodes) <= 4.5 * mma
        assert loads <= 0.35 * mma


def test_it_needs_no_driver_to_load():
    needed = subprocess.run(["readelf", "-d", LIBRARY], capture_output=True, text=True, check=True)
    assert "libcuda" not in needed.stdout
    assert ctypes.CDLL(LIBRARY).bandattn_set_num_threads(0, None) == 0
