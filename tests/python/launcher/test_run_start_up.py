"""How `bandattn run` gets into a Python, and what it leaves alone there."""

import sys
import venv

import pytest

from launching import BANDATTN, execute, under_run

STATE = "import sys; print(*sorted(sys.modules), sys.path, sep='\\n')"


def test_only_the_hook_is_imported_and_sitecustomize_runs(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('mine')")
    command = "env", f"PYTHONPATH={tmp_path}", sys.executable, "-c", STATE
    stock, (output, line) = execute(*command).stdout, under_run(*command)
    assert output.startswith("mine\n")
    # An editable install's finder imports some of the standard library. tests/package has a wheel.
    differences = set(output.splitlines()) ^ set(stock.splitlines())
    assert {x.partition(".")[0] for x in differences} - sys.stdlib_module_names == {
        "_bandattn_startup"
    }
    assert "no import of PyTorch or ONNX Runtime" in line


@pytest.mark.parametrize("flags", [[], ["-I"]])
def test_a_host_keeps_its_own_loader_after_a_program_has_looked_for_it(flags):
    program = """
import importlib.util
assert importlib.util.find_spec("onnxruntime").loader.is_package("onnxruntime")
import onnxruntime
print(type(onnxruntime.__loader__), type(onnxruntime.__spec__.loader))
"""
    output, line = under_run("env", "PYTHONPATH=", sys.executable, *flags, "-c", program)
    assert output == execute(sys.executable, "-c", program).stdout
    assert "ONNX Runtime was imported, but no session" in line


def test_a_host_that_cannot_be_served_runs_as_stock(tmp_path):
    (tmp_path / "torch.py").write_text("__version__ = '1.13'")
    program = "import torch; print(torch.__version__)"
    output, line = under_run(sys.executable, "-c", program, PYTHONPATH=tmp_path)
    assert output == "1.13\n"
    assert "PyTorch ran without bandattn: it is version 1.13" in line


def test_a_host_that_is_missing_or_fails_raises_its_own_error(tmp_path):
    (tmp_path / "torch.py").write_text("raise OSError('broken')")
    program = """
for name in "torch", "llama_cpp":
    try:
        __import__(name)
    except Exception as error:
        print(repr(error))
"""
    output, _ = under_run(sys.executable, "-c", program, PYTHONPATH=tmp_path)
    assert output == execute(sys.executable, "-c", program, PYTHONPATH=tmp_path).stdout
    assert "broken" in output


def test_a_python_of_another_environment_runs_as_it_is_and_is_named(tmp_path):
    venv.create(tmp_path, symlinks=True)
    output, line = under_run(python := tmp_path / "bin/python", "-c", STATE)
    assert output == execute(python, "-c", STATE).stdout
    assert f"The Python {python} is of another environment" in line
    assert "No libggml-cpu" not in line


def test_a_runner_inside_another_leaves_the_work_to_that():
    inner = *BANDATTN, "run", sys.executable, "-c", "import onnxruntime"
    (line,) = execute(*BANDATTN, "run", *inner).stderr.splitlines()
    assert "ONNX Runtime was imported" in line
