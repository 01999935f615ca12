"""`check` names planted faults, and says where they are."""

import json
import os
import subprocess
import sys
from itertools import product
from multiprocessing.connection import Connection

import pytest
import torch

import bandattn
import planted
from bandattn.__main__ import main
from bandattn.doctor import Case, assert_right, check, onnx
from bandattn.doctor._cases.sweep import sweep
from planted import band, flash
from specimens.broken import BROKEN, PLANTED

SHORT = [case for case in sweep() if not case.stresses and case.sq * case.sk < 10000]
pytestmark = pytest.mark.usefixtures("one_thread")


def kinds(*arguments, **settings):
    return [finding.kind for finding in check(*arguments, cases=SHORT, **settings).findings]


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
@pytest.mark.parametrize(("name", "convention", "kind"), PLANTED)
def test_planted_faults(name, convention, kind, dtype):
    assert kinds(getattr(planted, name), convention, dtype=dtype) == [kind]


def moved(name, by):
    return lambda seen, **c: band(**c | {name: c[name] + by * (c[name] >= -min(by, 0))})


MUTATIONS = {
    "top-left alignment": lambda seen, **c: band(**c | {"offset": 0}),
    "window one key too wide": moved("left", 1),
    "window one key too narrow": moved("left", -1),
    "right bound one key too wide": moved("right", 1),
    "window ignored": lambda seen, **c: band(**c | {"left": -1}),
    "partial tile of queries lost": lambda seen, **c: (
        seen & (torch.arange(c["sq"]) < c["sq"] // 64 * 64)[:, None]
    ),
    "wrong keys": lambda seen, **c: seen & (torch.arange(c["sk"]) != c["sk"] - 2),
}
WHEN = {
    "always": lambda c: True,
    "in prefill": lambda c: c["sq"] > 1,
    "on long caches": lambda c: c["sk"] > 64,
}


@pytest.mark.parametrize(("kind", "when"), list(product(MUTATIONS, WHEN)))
def test_mutants_of_the_mask(kind, when):
    mutant = flash(lambda seen, **c: MUTATIONS[kind](seen, **c) if WHEN[when](c) else seen)
    found = kinds(mutant, "flash-attn")
    assert kind in found if kind == "wrong keys" else found == [kind]


@pytest.mark.parametrize(
    ("kind", "mutant"),
    [
        ("softcap ignored", flash(softcap=lambda given, dim: 0)),
        ("scale ignored", flash(scale=lambda given, dim: None)),
        (
            "other scale (times ln 2)",
            flash(scale=lambda given, dim: (given["scale"] or dim**-0.5) * 0.6931),
        ),
        (
            "softcap before the scale",
            flash(softcap=lambda given, dim: given["softcap"] * dim**-0.5),
        ),
        ("wrong KV head (h mod Hk)", flash(interleave=lambda given, dim: True)),
        (
            "wrong values",
            flash(scale=lambda given, dim: 0.125 if dim == 128 else given["scale"] and 0.3),
        ),
    ],
)
def test_mutants_of_the_arithmetic(kind, mutant):
    assert kind in kinds(mutant, "flash-attn")


def test_faults_beyond_the_forward_mask():
    def other_backward(*tensors, **options):
        wrong = planted.wide_window(*tensors, **options)
        return planted.right(*tensors, **options).detach() + (wrong - wrong.detach())

    def leaky(q, k, v, **options):
        return bandattn.attention(q, k, v, **options) + 0 * v.sum()

    def nan_rows(*tensors, **options):
        out = planted.right(*tensors, **options)
        return out.masked_fill((out == 0).all(-1, keepdim=True) & tensors[0].any(), torch.nan)

    def other_forward(q, k, v, **options):
        return planted.right(q, k, v, **options) * (2 if q.requires_grad else 1)

    assert kinds(other_forward, "flash-attn") == ["wrong output in training"]
    assert kinds(other_backward, "flash-attn") == ["backward mask: window one key too wide"]
    assert "unused slots leak" in kinds(leaky, "bandattn")
    assert kinds(nan_rows, "flash-attn") == ["empty row is not 0"]


def test_a_refused_option_is_no_fault():
    report = check(planted.right, "flash-attn", cases=SHORT)
    assert list(report.unsupported) == ["alibi_slopes"]
    trained = check(planted.right, "flash-attn", cases=[x for x in SHORT if x.sk <= 256])
    assert trained.backward_calls == trained.calls
    with pytest.raises(AssertionError, match="window one key too wide"):
        assert_right(planted.wide_window, "flash-attn", cases=SHORT)


def test_the_sentence_and_the_reproduction(capsys):
    case = Case(1, 256, {"left": 127, "right": 0, "q_offset": 255})
    (finding,) = check(planted.wide_window, "flash-attn", cases=[case]).findings
    assert finding.sentence == (
        "with 1 query and 256 keys it sees keys 127..255 (129 keys); "
        "a window of 128 should see keys 128..255 (128 keys)"
    )
    exec(finding.reproduce, {"kernel": planted.wide_window})
    assert finding.masks.splitlines()[1] in capsys.readouterr().out


def test_onnx_runtime_is_faulted_only_where_it_differs_from_the_evaluator():
    for finding in check(onnx.runtime, "onnx", cases=SHORT).findings:
        assert finding.kind == "causal ignored with a single query"
        assert_right(onnx.evaluator, "onnx", cases=[finding.case])


def only_finding(name, *cases):
    (finding,) = check(BROKEN[name].function, "flash-attn", cases=cases).findings
    return finding


def test_a_finding_says_which_sequences_heads_and_rows():
    def kernel(q, k, v, **options):
        out = planted.right(q, k, v, **options)
        out[1:, 64:, 2:3] *= 2
        return out

    cases = [Case(sq, 8, heads=4, batch=3) for sq in (70, 100)]
    (finding,) = check(kernel, "flash-attn", cases=cases).findings
    assert finding.where == "sequences 1..2 of 3; head 2 of 4; rows 64..69 of 70"
    assert finding.pattern == "the wrong rows are in the last, partial tile of 64"
    assert finding.where in str(finding)
    assert finding.pattern in str(finding)


@pytest.mark.parametrize(
    ("name", "sq", "pattern"),
    [
        ("LastKeyOfEachSplitLost", 1, "each wrong key is the last of a tile of 2048"),
        ("SplitsOverlapByOneKey", 1, "each wrong key is the first of a tile of 1024"),
        ("StopsAfter512Keys", 1, "the wrong keys begin at a multiple of 512"),
        ("LastRowOfEachTileRepeated", 70, "each wrong row is the last of a tile of 32"),
        ("DQWithoutScale", 70, ""),
    ],
)
def test_a_finding_names_the_tile_size(name, sq, pattern):
    cases = (Case(sq, sk, heads=1, kv_heads=1) for sk in ((2100, 2700) if sq == 1 else (9, 20)))
    assert only_finding(name, *cases).pattern == pattern


def test_a_gradient_that_is_off_by_a_factor():
    assert only_finding("DQWithoutScale", Case(4, 4)).sentence == (
        "with 4 queries and 4 keys dQ is 8 times what it should be"
    )


@pytest.mark.parametrize(("value", "word"), [(torch.nan, "NaN"), (torch.inf, "infinity")])
def test_nan_is_no_mask_fault(value, word):
    def forward(*tensors):
        return planted.right(*tensors).index_fill(1, torch.tensor(2), value)

    def backward(q, k, v):
        if k.requires_grad:
            k.register_hook(lambda d_k: d_k.index_fill(1, torch.tensor(2), value))
        return planted.right(q, k, v)

    for kernel, what, where in ((forward, "the output", "row 2"), (backward, "dK", "key 2")):
        (finding,) = check(kernel, "flash-attn", cases=[Case(4, 4)]).findings
        assert (finding.kind, finding.masks) == (f"{word} in {what}", "")
        assert finding.where.endswith(f"{where} of 4")


def test_the_report_ends_with_what_was_not_examined():
    def kernel(q, k, v):
        return planted.right(q, k, v).detach()

    report = check(kernel, "flash-attn", dtype="bf16", cases=[Case(2, 7), Case(2, 7, {"scale": 1})])
    assert str(report).endswith("\n  ".join(["Not examined:", *report.not_examined]))
    assert json.loads(report.to_json())["not_examined"] == report.not_examined
    refused, features, gradients, types, lengths, *_ = report.not_examined
    assert refused == "the 1 call that it refused"
    assert {"a batch", "scale", "over 512 keys", "the paged form"} < set(features.split(", "))
    assert gradients == "gradients (its output has no gradient)"
    assert types == "types other than bf16, and errors in values below 4.7%"
    assert lengths == "more than 2 queries or 7 keys"


def test_long_calls_stop_after_five_failures():
    def kernel(q, k, v):
        return planted.right(q, k[:, :512], v[:, :512])

    cases = [Case(1, 600 + n) for n in range(7)] + [Case(1, 7)]
    report = check(kernel, "flash-attn", dtype="f32", cases=cases)
    assert report.calls == 6
    assert "the remaining long calls, since several had failed" in report.not_examined


def test_the_json_report_keeps_the_fields_of_version_1():
    case = Case(1, 4, {"right": 0, "q_offset": 3})
    report = json.loads(check(planted.top_left_decode, "flash-attn", cases=[case]).to_json())
    (finding,) = report["findings"]
    assert report.keys() > {"version", "clean", "convention", "dtype", "calls", "backward_calls"}
    assert report.keys() > {"unsupported", "complete"}
    assert finding.keys() > {"kind", "sentence", "case", "call", "count", "masks", "reproduce"}
    assert Case(**finding["case"]) == case


@pytest.fixture
def _beside_the_kernels(monkeypatch, request):
    monkeypatch.chdir(request.path.parent)


@pytest.fixture
def _time_runs_out_only_in_a_hang(monkeypatch):
    """The kernel says when it hangs, so a slow machine cannot pass for one."""
    sign, poll = planted.sign_of_a_hang(os.getpid()), Connection.poll
    sign.unlink(missing_ok=True)

    def wait(pipe, seconds):
        while not poll(pipe, 0.05):
            if sign.exists():
                sign.unlink()
                assert seconds == 5
                return False
        return True

    monkeypatch.setattr(Connection, "poll", wait)


@pytest.mark.usefixtures("_beside_the_kernels", "_time_runs_out_only_in_a_hang")
@pytest.mark.parametrize(
    ("name", "kind"),
    [("right", None), ("crashes_on_long_caches", "crash"), ("hangs_on_long_caches", "hang")],
)
def test_the_command(name, kind, capfd, monkeypatch):
    monkeypatch.setattr("bandattn.doctor._commands.sweep", lambda convention: SHORT)
    status = main(["check", f"planted:{name}", "--as", "flash-attn", "--json", "--timeout", "5"])
    report = json.loads(capfd.readouterr().out)
    assert (status, report["version"], report["complete"]) == (bool(kind), 1, True)
    assert [finding["kind"] for finding in report["findings"]] == [kind] * bool(kind)


@pytest.mark.usefixtures("_beside_the_kernels")
@pytest.mark.parametrize(
    ("target", "words"),
    [
        ("nowhere:f", "No module named 'nowhere'"),
        ("planted:takes_two", "this one takes (q, k)"),
        ("planted:masked", "refuses even the simplest call"),
    ],
)
def test_bad_usage_gets_one_line(target, words, capfd):
    assert main(["check", target, "--as", "flash-attn"]) == 2
    (line,) = capfd.readouterr().err.splitlines()
    assert words in line


def test_only_watch_imports_the_compiler():
    code = """
import sys
from bandattn import doctor
assert {*doctor.__all__} <= {*dir(doctor)} and not hasattr(doctor, "warnings")
assert "torch._dynamo" not in sys.modules
from bandattn.doctor import *
assert isinstance(watch(lambda q, k, v: q, "flash-attn"), Watched)
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("dtype", ["bf16", "bfloat16", torch.bfloat16])
def test_spellings_of_a_type(dtype):
    assert check(bandattn.attention, "bandattn", dtype=dtype, cases=[Case(1, 4)]).dtype == "bf16"
