"""`bandattn compare`. No test measures time: the figures are checked on runs that are made up."""

import json
import os
import subprocess
import sys

import onnx.parser
import pytest

from bandattn._compare import report
from bandattn._compare.outputs import compare_outputs
from bandattn._compare.runs import Run
from bandattn._run import Tally
from launching import BANDATTN
from test_run_hosts import ATTENTION

SIDE = 'if test -n "$BANDATTN_RUN"; then echo ours; else echo stock; fi'


def compare(*words, **options):
    options.setdefault("input", "")
    return subprocess.run([*BANDATTN, "compare", *words], capture_output=True, text=True, **options)


def facts_of(stock, ours, attention=0.0):
    sides = ([Run(x, b"", Tally(1, 0, attention, "")) for x in side] for side in (stock, ours))
    return report.as_json(*sides, compare_outputs([b""], [b""]))


def test_a_program_runs_in_turns_with_the_same_input(tmp_path):
    onnx.save(onnx.parser.parse_model(ATTENTION), tmp_path / "model.onnx")
    (tmp_path / "app.py").write_text("""
import numpy, onnxruntime
x = numpy.full((1, 2, 3, 8), float(input()), "f")
print(onnxruntime.InferenceSession("model.onnx").run(None, {"x": x})[0].mean().round(3))
""")
    command = "sh", "-c", f'{SIDE} >>order; "$0" app.py | tee -a printed', sys.executable
    result = compare("--json", "--rounds", "2", "--", *command, cwd=tmp_path, input="1.5\n")
    assert result.returncode == 0, result.stderr
    assert (tmp_path / "order").read_text().split() == ["stock", "ours", "stock", "stock", "ours"]
    assert (tmp_path / "printed").read_text().split() == ["1.5"] * 5
    assert "run 5 of 5, with bandattn" in result.stderr
    facts = json.loads(result.stdout)
    assert (facts["version"], facts["rounds"], facts["output"]["verdict"]) == (1, 2, "same")
    assert (facts["calls"]["taken"], facts["calls"]["left"]) == (1, 0)
    assert facts["attention_share"]["bandattn"] > 0


def test_it_stops_when_no_call_comes_and_does_not_wait_for_input():
    reading, writing = os.pipe()
    result = compare("sh", "-c", SIDE, stdin=reading, input=None)
    os.close(reading), os.close(writing)
    assert result.stderr.count("bandattn: run ") == 2
    assert "not compared, since no call came" in result.stdout
    assert "stock:\n  stock\n\nbandattn:\n  ours" in result.stdout


@pytest.mark.parametrize(
    ("words", "status", "messages"),
    [
        (["sh", "-c", "echo no model >&2; exit 3"], 3, ["no model\n", "failed without bandattn"]),
        (["sh", "-c", 'test -z "$BANDATTN_RUN" || kill $$'], 143, ["with bandattn", "Terminated"]),
        (["no-such-command"], 127, ["command not found"]),
        (["--rounds", "1", "true"], 2, ["2 or more"]),
        (["echo", "bandattn: 0.2 is running attention, with its avx2"], 2, ["itself"]),
        ([], 2, ["compare needs a command"]),
    ],
)
def test_a_failure_ends_it(words, status, messages):
    result = compare(*words)
    assert (result.returncode, result.stdout) == (status, "")
    assert all(message in result.stderr for message in messages)


def test_a_speedup_with_its_spread_and_its_ceiling():
    facts = facts_of([10, 10.2, 9.8], [8, 8, 8], attention=2)
    assert (facts["speedup"], facts["within_noise"]) == (1.25, False)
    assert facts["attention_share"] == pytest.approx({"stock": 0.4, "bandattn": 0.25})
    assert facts["ceiling"] == pytest.approx(10 / 6)
    assert "1.25x with bandattn (1.23x to 1.27x in 3 rounds)" in report.as_text(facts)
    assert "0.80x with bandattn, which is slower" in report.as_text(facts_of([8, 8], [10, 10.01]))


def test_three_wins_by_uneven_margins_are_noise():
    facts = facts_of([10.1, 11, 10.2], [10, 10, 10], attention=1)
    assert facts["within_noise"]
    assert facts["ceiling"] == pytest.approx(1 / 0.9)
    assert "within the noise (1.01x to 1.10x in 3 rounds)" in report.as_text(facts)


def test_workers_side_by_side_give_no_ceiling():
    facts = facts_of([10, 10], [8, 8.01], attention=12)
    assert facts["ceiling"] is None
    assert "side by side" in report.as_text(facts)


def test_a_table_of_figures_is_shown_whole():
    tables = [f"| test | t/s |\n| pp512 |{x:>8} |\n".encode() for x in (98.5, 97.1, 99.0, 180.25)]
    outputs = compare_outputs(tables[:3], tables[3:])
    assert (outputs.verdict, outputs.stock_varies) == ("numbers differ", True)
    assert outputs.bandattn == tables[3].decode().splitlines()


def test_of_a_long_output_the_difference_is_shown():
    stock, ours = (b"same\n" * 99 + b"x" * 999 + end for end in (b"cat", b"dog\xff"))
    outputs = compare_outputs([b"downloading", stock, stock], [stock, ours])
    assert (outputs.verdict, outputs.stock_varies) == ("text differs", False)
    assert (outputs.stock, outputs.bandattn) == tuple(
        [f"...{'x' * 100}{end}"] for end in ("cat", "dog\N{REPLACEMENT CHARACTER}")
    )


def test_a_stable_line_that_differs_is_shown_among_noisy_ones():
    logs = [f"took {n} ms\n" * 40 + f"label {label}\x1b" for n, label in enumerate((3, 3, 3, 7))]
    outputs = compare_outputs([x.encode() for x in logs[:3]], [logs[3].encode()])
    assert outputs.bandattn[-2:] == [
        "label 7\N{REPLACEMENT CHARACTER}",
        "... and 25 more that differ",
    ]
