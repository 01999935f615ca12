"""What a GPU's Python calls need, as far as a CPU can show it."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from bandattn._gpu import to_device
from bandattn.compat import aiter
from bandattn.compat.flash_attn import hopper


def test_the_gpu_checks_tests_pass_on_the_cpu():
    script = Path(__file__).parents[2] / "gpu" / "test_torch.py"
    environment = os.environ | {"BANDATTN_TEST_DEVICE": "cpu"}
    result = subprocess.run(
        [sys.executable, script], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert "OK (skipped=3)" in result.stderr


class RefusesCopies(TorchDispatchMode):
    """Meta tensors stand for a GPU's. They cannot be read, and this refuses a copy to one."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        assert not (func is torch.ops.aten._to_copy.default and args[0].is_cpu and result.is_meta)
        return result


@pytest.mark.parametrize("number", [0.5, 7, np.array(0.5, np.float32), torch.tensor(3)])
def test_a_number_reaches_the_device_without_a_copy(number):
    with RefusesCopies():
        found = to_device(number, torch.device("meta"))
    assert (found.is_meta, found.dtype) == (True, torch.as_tensor(number).dtype)


@pytest.mark.parametrize("cache_type", [torch.float8_e4m3fn, torch.bfloat16])
def test_descales_stay_on_the_device(cache_type):
    with torch.device("meta"):
        q, cache = (
            torch.empty(2, 4, 8, dtype=torch.bfloat16),
            torch.empty(2, 16, 2, 8, dtype=cache_type),
        )
        starts, lengths, table = (torch.empty(x, dtype=torch.int32) for x in (3, 2, (2, 1)))
        descales = {"k_descale": torch.ones(2, 2), "v_descale": torch.ones(2, 2)}
    with RefusesCopies():
        out = hopper.flash_attn_with_kvcache(
            q, cache, cache, cache_seqlens=lengths, cu_seqlens_q=starts, **descales
        )
        band = 1, lengths, 16, 0.1, True, (-1, -1), table, 0, None
        assert (
            aiter.unified_attention(q, cache, cache, out, starts, *band, **descales).shape
            == q.shape
        )
