"""The sweep finds every broken kernel, and accuses no right one."""

import pytest
import torch

import bandattn
from bandattn.compat import aiter, flash_attn, gpt_oss
from bandattn.compat.flash_attn import cute, hopper
from bandattn.doctor import check, onnx
from bandattn.doctor._cases.expected import Expected
from bandattn.doctor._cases.sweep import sweep
from bandattn.doctor._checking.examine import examine
from bandattn.doctor._conventions.kernel import make_kernel
from specimens import blind
from specimens.broken import BROKEN
from specimens.right import RIGHT

# Most faults show in several cases, one of which comes early in this order. Neighbours stay
# together, since a kernel that keeps a stale plan needs two like calls in a row.
CASES = sweep()
RUNS = [CASES[first : first + 8] for first in range(0, len(CASES), 8)]
INTERLEAVED = [case for first in range(8) for run in RUNS[first::8] for case in run]
SHORT_AND_SOME_LONG = [case for case in CASES if not case.is_long or case.sk == 1300]
pytestmark = pytest.mark.usefixtures("one_thread")


def test_the_expected_output_is_the_definitions():
    for case in CASES:
        if case.form == "dense" and case.sq < 200:
            expected, (q, k, v) = Expected(case), case.random_inputs()
            found = expected.output(expected.weights(q, k), v)
            wanted = bandattn.reference(q, k, v, **case.options).float()
            torch.testing.assert_close(found, wanted, atol=1e-5, rtol=1e-5, equal_nan=True)


@pytest.mark.parametrize("name", BROKEN | blind.BROKEN)
@pytest.mark.slow
def test_broken_kernels(name):
    """The first symptom settles it. `make doctor-score` goes on to the end, and checks names."""
    specimen = (BROKEN | blind.BROKEN)[name]
    kernel = make_kernel(specimen.function, specimen.convention, specimen.dtype, "cpu")
    outcomes = filter(None, (examine(kernel, case) for case in INTERLEAVED))
    assert any(outcome.symptom for outcome in outcomes)


@pytest.mark.parametrize("name", blind.BROKEN)
def test_a_blind_kernel_is_broken_only_where_it_says(name):
    def error(found, wanted):
        found, wanted = found.detach().float(), wanted.detach().float()
        return ((found - wanted).abs().max() / wanted.abs().max()).nan_to_num(torch.inf)

    assert error(*blind.CONTROLS[name]()) < error(*blind.WITNESSES[name]()) / 2


@pytest.mark.parametrize(
    "name",
    ["KeysOfTheFirstSequence", "StopsAfter512Keys", "MaximumNotSubtracted", "DQWithoutScale"],
)
@pytest.mark.slow
def test_names_of_faults_that_only_some_calls_show(name):
    report = check(BROKEN[name].function, "flash-attn", dtype="bf16")
    assert BROKEN[name].finding in [finding.kind for finding in report.findings]


@pytest.mark.parametrize(
    "name",
    [
        "plain in bf16",
        "PyTorch in f32",
        "16-bit operands in f16",
        "prescaled query",
        "atomic_bf16_dq",
    ],
)
def test_right_kernels(name):
    """`make doctor-score` runs the others too."""
    specimen = (RIGHT | blind.RIGHT)[name]
    report = check(specimen.function, specimen.convention, dtype=specimen.dtype)
    assert report.clean, str(report)
    assert report.calls > 100


@pytest.mark.parametrize(
    ("function", "convention"),
    [
        (bandattn.attention, "bandattn"),
        (gpt_oss.attention, "gpt-oss"),
        *(
            (getattr(flash_attn, f"flash_attn_{name}"), "flash-attn")
            for name in ("func", "varlen_func", "with_kvcache")
        ),
        *((getattr(aiter, name), "aiter") for name in aiter.__all__),
    ],
)
def test_our_own_front_ends(function, convention):
    report = check(function, convention, dtype="bf16", cases=SHORT_AND_SOME_LONG)
    assert report.clean, str(report)
    assert not report.unsupported
    assert report.calls > 100


@pytest.mark.parametrize(
    "function",
    [hopper.flash_attn_varlen_func, hopper.flash_attn_with_kvcache, cute.flash_attn_varlen_func],
)
def test_the_calls_of_flash_attention_3_and_4(function):
    cases = [case for case in CASES if case.sk <= 33]
    report = check(function, "flash-attn", dtype="bf16", cases=cases)
    assert report.clean, str(report)
    assert list(report.unsupported) == ["alibi_slopes"]


def test_the_onnx_evaluator():
    assert check(onnx.evaluator, "onnx", cases=SHORT_AND_SOME_LONG).clean
