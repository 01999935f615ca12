"""`install()`, in a process of its own, since it lasts."""

import subprocess
import sys
from types import ModuleType

import pytest

from bandattn.compat import flash_attn

IMPORTS = """
import importlib, importlib.util, pkgutil, sys
from bandattn.compat import flash_attn as ours
assert not [name for name in sys.modules if name.startswith("flash_attn")]
ours.install()
ours.install()

import flash_attn, flash_attn_interface
import flash_attn.cute.interface as four
from flash_attn import cute
from flash_attn.bert_padding import pad_input
from flash_attn.cute import flash_attn_func
from flash_attn.flash_attn_interface import flash_attn_varlen_func
from flash_attn.layers.rotary import apply_rotary_emb
from flash_attn.ops.triton.rotary import apply_rotary
assert flash_attn is ours and flash_attn_varlen_func is ours.flash_attn_varlen_func
assert flash_attn_interface is ours.hopper and cute is ours.cute
assert flash_attn_func is four.flash_attn_func is not ours.flash_attn_func
assert apply_rotary is flash_attn.ops.triton.rotary.apply_rotary

for found in pkgutil.walk_packages(ours.__path__, ours.__name__ + "."):
    name = found.name.removeprefix("bandattn.compat.")
    if "._" not in name and name != "flash_attn.hopper":
        assert importlib.import_module(name) is sys.modules[found.name], name
        assert importlib.util.find_spec(name), name
assert importlib.util.find_spec("flash_attn") and importlib.util.find_spec("flash_attn_interface")
assert importlib.util.find_spec("flash_attn.ops.triton.layer_norm") is None

import transformers
for version in (2, 3, 4):
    assert not getattr(transformers.utils, f"is_flash_attn_{version}_available")()
transformers.LlamaForCausalLM
"""


def test_every_import_is_served_after_install_only():
    result = subprocess.run([sys.executable, "-c", IMPORTS], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("name", ["flash_attn", "flash_attn_interface"])
def test_another_package_is_never_replaced(monkeypatch, name):
    monkeypatch.setitem(sys.modules, name, ModuleType(name))
    with pytest.raises(RuntimeError, match=f"another {name} is"):
        flash_attn.install()
    assert [served for served in sys.modules if served.startswith("flash_attn")] == [name]
