"""Running a Python program as it is, and under `bandattn run`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np

PROGRAMS = Path(__file__).with_name("programs")
BANDATTN = [sys.executable, "-m", "bandattn"]


def execute(*command, **environment):
    result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result


def under_run(*command, **environment):
    """The output, and the closing line without its name."""
    result = execute(*BANDATTN, "run", "--", *command, **environment)
    return result.stdout, result.stderr.splitlines()[-1].removeprefix("bandattn: ")


def agrees_with_stock(program, *arguments, tolerance=2e-5, **environment):
    """Each program prints a JSON object. Returns the closing line."""
    command = sys.executable, PROGRAMS / program, *arguments
    stock = json.loads(execute(*command, **environment).stdout)
    output, line = under_run(*command, **environment)
    ours = json.loads(output)
    assert ours.keys() == stock.keys()
    for name, value in stock.items():
        if isinstance(value, str):
            assert ours[name] == value, name
        else:
            np.testing.assert_allclose(ours[name], value, atol=tolerance, rtol=0, err_msg=name)
    return line
