"""Other libraries' private names stay in one file for each, and a missing one is named."""

import ast
import importlib
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import bandattn
from bandattn.compat.transformers import _private

PACKAGE = Path(bandattn.__file__).parent
HOMES = {"_hosts/onnx_runtime.py", "_torch_private.py", "compat/transformers/_private.py"}


def private_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and re.match(r"_[^_]", node.attr):
            yield node.attr
        elif isinstance(node, ast.ImportFrom) and not node.level:
            names = [*node.module.split("."), *(alias.name for alias in node.names)]
            yield from (name for name in names if re.match(r"_[^_]", name))


def own_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            yield node.name
        elif isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == "self":
            yield node.attr


def test_no_other_file_uses_one():
    trees = {
        path.relative_to(PACKAGE).as_posix(): ast.parse(path.read_text())
        for path in PACKAGE.rglob("*.py")
    }
    ours = {name for tree in trees.values() for name in own_names(tree)}
    documented = {"_exit", "_replace", "_asdict"}  # of the standard library
    foreign = {path for path, tree in trees.items() if {*private_names(tree)} - ours - documented}
    assert foreign == HOMES


@pytest.mark.parametrize(
    ("owner", "name", "module"),
    [
        (torch._C, "_len_torch_dispatch_stack", "_torch_private"),
        (torch.autograd.forward_ad, "_current_level", "_torch_private"),
    ],
    ids=["torch._C", "forward_ad"],
)
def test_a_missing_one_of_torch_fails_at_import(owner, name, module, monkeypatch):
    importlib.import_module(f"bandattn.{module}")
    monkeypatch.delitem(sys.modules, f"bandattn.{module}")
    monkeypatch.delattr(owner, name)
    with pytest.raises(ImportError, match=f"bandattn needs .*{name}, and t\\w+ \\d"):
        importlib.import_module(f"bandattn.{module}")


NAMES = sorted({name for feature in _private.FEATURES for name in feature.names})


def test_this_transformers_has_them_all():
    assert [feature.problem for feature in _private.FEATURES if feature.problem] == []


def test_a_missing_one_of_transformers_costs_only_its_features():
    script = Path(__file__).with_name("moved_names.py")
    result = subprocess.run([sys.executable, script, *NAMES], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    outcomes = json.loads(result.stdout)
    for name in NAMES:
        found, lost = outcomes[name], [x for x in _private.FEATURES if name in x.names]
        assert found["attention"] == "works", name
        for warning, feature in zip(found["warnings"], lost, strict=True):
            assert warning.startswith(feature.loss)
            assert name.replace(":", ".") in warning
        cache = "InPlaceCache cannot be used" if _private.IN_PLACE_CACHE in lost else "works"
        batching = "Implementation bandattn is not" if _private.BATCHING in lost else "works"
        assert found["cache"].startswith(cache), name
        assert found["batching"].startswith(batching), name


def test_a_mask_function_that_captures_other_values_is_not_recognised(monkeypatch):
    monkeypatch.setattr(_private, "FEATURES", [])
    assert _private._code_of("sliding_window_overlay", "width") is not _private.WINDOW
    assert "no longer a function of ('width',)" in _private.FEATURES[0].problem
