"""The extension module on the emulator, with host arrays that DLPack says are on a GPU."""

import ctypes
import importlib.util
import subprocess
import sysconfig
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[2]
KINDS, DLPACK_DEVICES = {"cuda": 1, "hip": 2}, {"cuda": 2, "hip": 10}


class OnGpu:
    def __init__(self, array, backend, index=0):
        self.array, self.device = array, (DLPACK_DEVICES[backend], index)

    def __dlpack__(self, **keywords):
        capsule, address_in = (
            self.array.__dlpack__(**keywords),
            ctypes.pythonapi.PyCapsule_GetPointer,
        )
        address_in.restype = ctypes.c_void_p
        managed = address_in(ctypes.py_object(capsule), b"dltensor_versioned")
        (ctypes.c_int32 * 2).from_address(managed + 40)[:] = self.device  # dl_tensor.device
        return capsule


@pytest.fixture(scope="module", params=KINDS)
def build(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("binding") / "_core.so"
    dlpack = Path(importlib.util.find_spec("tvm_ffi").origin).parent / "include" / "dlpack"
    folders = ROOT / "include", ROOT / "src", ROOT / "integrations", dlpack
    includes = [f"-I{x}" for x in (*folders, sysconfig.get_path("include"))]
    sources = [*ROOT.glob("python/binding/**/*.c"), ROOT / "integrations/tally/tally.c"]
    library = ROOT / "build" / request.param / "tests/c/gpu/libbandattn_on_emulator.a"
    flags = ["-shared", "-fPIC", "-fopenmp", "-Wl,--exclude-libs,ALL", "-lstdc++", "-lm"]
    subprocess.run(["cc", *includes, *sources, library, *flags, "-o", path], check=True)
    spec = importlib.util.spec_from_file_location("_core", path)
    return request.param, importlib.util.module_from_spec(spec)


def decode_step(backend):
    """With Q = 0 and V[j] = j, the last 128 of 256 keys give 191.5."""
    q, v = np.zeros((1, 1, 2, 64), "f2"), np.indices((1, 256, 1, 64), "f2")[1]
    arrays = {"q": q, "k": v, "v": v, "out": np.empty_like(q)}
    options = {"window": 128, "align": 2, "device": (KINDS[backend], 0, 0)}
    return {name: OnGpu(x, backend) for name, x in arrays.items()} | options


def test_a_call_on_the_device(build):
    backend, core = build
    assert core.info()[4] == backend
    call = decode_step(backend)
    core.attention(call)
    assert (call["out"].array == 191.5).all()


def test_tensors_elsewhere_are_refused(build):
    backend, core = build
    call, other = decode_step(backend), "cuda" if backend == "hip" else "hip"
    keys = call["k"].array
    for k in (keys, OnGpu(keys, backend, 1), OnGpu(keys, other)):
        with pytest.raises(ValueError, match="k is not in the memory of GPU 0"):
            core.attention(call | {"k": k})
    del call["device"]
    with pytest.raises(ValueError, match="q is not in CPU memory"):
        core.attention(call)
