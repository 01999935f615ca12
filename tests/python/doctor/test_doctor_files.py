"""`explain` reads files as people save them, and answers a bad one with one sentence."""

import json
import pickle
import random
import zipfile

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from bandattn.__main__ import main
from bandattn.doctor import explain
from test_doctor_explain import INTENDED, call, saved

WORDS = ["window=128", "align=bottom_right"]


@pytest.mark.parametrize("name", ["call.safetensors", "CALL.NPZ", "no suffix"])
@pytest.mark.parametrize("layout", ["bshd", "bhsd", "as in transformers", "no batch"])
def test_names_and_layouts(tmp_path, name, layout, capsys):
    tensors = call(torch.float16, window=129)
    for key in {"bhsd": ["q", "k", "v", "out"], "as in transformers": "qkv"}.get(layout, []):
        tensors[key] = tensors[key].transpose(1, 2)
    if layout == "no batch":
        tensors = {key: x[0] if x.ndim == 4 else x for key, x in tensors.items()}
    renamed = dict(
        zip(("Query", "layer.0.KEY", "V", "attn_output", "S_aux"), tensors.values(), strict=True)
    )
    assert (
        main(
            [
                "explain",
                str(saved(tmp_path, renamed, name)),
                "--json",
                "window=128",
                "align=bottom_right",
            ]
        )
        == 1
    )
    assert json.loads(capsys.readouterr().out)["kinds"] == ["window one key too wide"]


def test_extra_entries_of_any_type_are_ignored(tmp_path):
    tensors = call(torch.float32, window=129)
    extras = {
        "config": {"window": 128},
        "note": "layer 3",
        "when": np.datetime64("2026-01-01"),
        "records": np.zeros(2, [("a", "f4"), ("b", "O")]),
        "half": np.zeros(3, "V2"),
        "mask": None,
        "output": "results.txt",
        "key": np.array([0, 42], np.uint32),
        "y": np.zeros((2, 6), int),
        "value": 0.5,
    }
    np.savez(path := tmp_path / "call.npz", **tensors, **extras)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("README.txt", "from the nightly run")
        archive.writestr("cut.npy", b"\x93NUMPY")
    assert explain(path, **INTENDED).kinds == ["window one key too wide"]

    extras = {"y": torch.arange(3), "codes": torch.zeros(4).to(torch.float8_e5m2)}
    save_file(tensors | extras | {"options/x": torch.ones(0)}, path, {"format": "pt"})
    assert explain(path, **INTENDED).kinds == ["window one key too wide"]


def test_a_padding_mask_of_integers(tmp_path):
    padding = {"attention_mask": (torch.arange(300) >= torch.tensor([[0], [250]])).long()}
    path = saved(tmp_path, call(torch.float32, kv_start=[0, 250]) | padding)
    assert explain(path, **INTENDED).verdict == "rounding"
    assert explain(saved(tmp_path, call(torch.float32) | padding), **INTENDED).kinds == [
        "mask ignored"
    ]


def test_a_dump_of_version_1(tmp_path):
    tensors = call(window=129)
    tensors["options/sinks"] = tensors.pop("sinks")
    notes = '{"version": 1, "options": {"left": 127, "right": 0, "align": "bottom_right"}}'
    save_file(tensors, tmp_path / "dump", {"bandattn": notes})
    assert explain(tmp_path / "dump").kinds == ["window one key too wide"]


def _cut(path, tensors):
    path.write_bytes(path.read_bytes()[:-100])


def _grown(path, tensors):
    with path.open("ab") as file:
        file.truncate(1 << 42)


def _with(**changes):
    return lambda path, tensors: save_file(tensors | changes, path)


def _with_notes(notes):
    return lambda path, tensors: save_file(tensors, path, {"bandattn": notes})


def _as_folder(path, tensors):
    path.unlink()
    path.mkdir()


SMALL = torch.ones(2, 2, 2, 32)
SPOILED = {
    "truncated": (_cut, "is not a whole"),
    "truncated npz": (_cut, "is not a whole"),
    "empty": (lambda path, _: path.write_bytes(b""), "is empty"),
    "empty npz": (lambda path, _: np.savez(path), "no tensor is q"),
    "oversized": (_grown, "4096 GiB"),
    "missing": (lambda path, _: path.unlink(), "No such file"),
    "a folder": (_as_folder, "directory"),
    "text": (lambda path, _: path.write_text("<html>Not found</html>"), "neither safetensors"),
    "torch.save": (lambda path, tensors: torch.save(tensors, path), "never opened"),
    "a pickle": (lambda path, tensors: path.write_bytes(pickle.dumps(tensors)), "neither"),
    "objects in an npz": (lambda path, _: np.savez(path, q=np.array([{}])), "no tensor of floats"),
    "bf16 in an npz": (lambda path, _: np.savez(path, q=np.zeros((1, 1), "V2")), "save bf16 as"),
    "integers": (_with(k=SMALL.int()), "k is no tensor of floats"),
    "fp8": (_with(k=SMALL.to(torch.float8_e4m3fn)), "dequantised"),
    "two outputs": (_with(y=SMALL.clone()), "pass --name out=NAME"),
    "no tokens": (_with(out=torch.ones(2, 0, 2, 32)), "nothing in it"),
    "either layout": (_with(out=SMALL), "pass --layout"),
    "wrong shapes": (_with(out=torch.ones(3, 3)), "have shapes"),
    "a line break in a name": (_with(**{"a\nb.out": SMALL}), "could each be out"),
    "a newer dump": (_with_notes('{"version": 2}'), "needs a newer"),
    "notes that are a list": (_with_notes("[]"), "is not a whole"),
    "unknown options": (_with_notes('{"version": 1, "options": {"x": 1}}'), "'x'"),
}


@pytest.mark.parametrize("kind", SPOILED)
def test_a_bad_file_gets_one_line(tmp_path, kind, capsys):
    tensors, (spoil, words) = call(torch.float32, sq=2, sk=2, heads=2), SPOILED[kind]
    path = saved(tmp_path, tensors, "call.npz" if "npz" in kind else "call.safetensors")
    spoil(path, tensors)
    status = main(["explain", str(path), "causal"])
    if kind == "oversized":
        path.unlink()
    (line,) = capsys.readouterr().err.splitlines()
    assert (status, words in line) == (2, True), line


def _damaged(data, rng):
    """Most of a file is numbers, so most changes go to its two ends, where the headers are."""
    at = rng.choice([rng.randrange(400), -rng.randrange(1, 400), rng.randrange(len(data))])
    change = rng.choice([rng.randbytes(1), rng.choice(b"0129-[]{}, fFiObB").to_bytes(), b""])
    return data[:at] if rng.random() < 0.1 else data[:at] + change + data[at:][1:]


def _damaged_entry(path, rng):
    """A zip file's checksums would catch the damage before NumPy's parser met it."""
    with zipfile.ZipFile(path) as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}
    name = rng.choice(["q.npy", "k.npy", "out.npy"])
    with zipfile.ZipFile(path, "w") as archive:
        for own, data in entries.items():
            archive.writestr(own, _damaged(data, rng) if own == name else data)


def _odd_tensors(tensors, rng):
    shape = [rng.choice([0, 1, 2, 3, 32]) for _ in range(rng.randrange(6))]
    dtype = rng.choice([torch.float64, torch.float16, torch.int64, torch.bool, torch.complex64])
    name = rng.choice(["q", "k", "v", "out", "sinks", "mask", "alibi_slopes"])
    is_same_shape = name in tensors and rng.random() < 0.3
    return tensors | {
        name: torch.ones(tensors[name].shape if is_same_shape else shape, dtype=dtype)
    }


@pytest.mark.filterwarnings(
    "ignore::SyntaxWarning", "ignore::DeprecationWarning", "ignore:Reading `"
)
@pytest.mark.parametrize("kind", ["npz", "entry of an npz", "safetensors", "dump", "tensors"])
def test_fuzzed_files(tmp_path, kind, capsys):
    rng, tensors, statuses = random.Random(0), call(torch.float32, sq=3, sk=5), set()
    for _ in range(300):
        own = _odd_tensors(tensors, rng) if kind == "tensors" else tensors
        path = saved(tmp_path, own, "call.npz" if "npz" in kind else "call.safetensors")
        if kind == "dump":
            save_file(tensors, path, {"bandattn": json.dumps({"version": 1, "options": INTENDED})})
        if kind == "entry of an npz":
            _damaged_entry(path, rng)
        elif kind != "tensors":
            path.write_bytes(_damaged(path.read_bytes(), rng))
        status = main(["explain", str(path), *WORDS])
        printed = capsys.readouterr()
        assert (printed.err.count("\n"), printed.out.count("\n")) == (status == 2, status != 2)
        statuses.add(status)
    assert 2 in statuses
    assert statuses & {0, 1}
