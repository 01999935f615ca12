"""A model that was loaded with bandattn runs in a process that has never called `register()`."""

import copy
import pickle
import subprocess
import sys
from functools import partial
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
import transformers

from tiny_models import language_models, padded_batch

# Each file is loaded in a fork of its own, since the first one registers bandattn.
WORKER = """
import multiprocessing, pickle, sys, torch, transformers.models.gemma2.modeling_gemma2

@torch.no_grad()
def check(path):
    assert "bandattn" not in sys.modules
    with open(path, "rb") as file:
        model, batch, wanted = (
            torch.load(file, weights_only=False) if path.endswith(".pt") else pickle.load(file)
        )
    import bandattn
    torch.testing.assert_close(model(**batch).logits, wanted, atol=5e-5, rtol=1e-4)
    return bandattn.call_count()

with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
    print(*pool.map(check, sys.argv[1:], 1))
"""


@torch.no_grad()
def test_in_a_fresh_process(tmp_path):
    """Gemma 2's padding tokens are right only if the new process knows its default."""
    (eager, ours), batch = language_models("gemma2"), padded_batch("left")
    wanted = eager(**batch).logits
    eager.config._attn_implementation = "bandattn"
    torch.save((ours, batch, wanted), tmp_path / "saved.pt")
    for name, model in {"loaded": ours, "copied": copy.deepcopy(ours), "assigned": eager}.items():
        (tmp_path / name).write_bytes(pickle.dumps((model, batch, wanted)))
    command = [sys.executable, "-c", WORKER, *tmp_path.iterdir()]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.stdout.split() == ["2"] * 4, result.stderr


@pytest.mark.parametrize("dumps", [pickle.dumps, ForkingPickler.dumps])
def test_only_our_configs_carry_anything_of_ours(dumps):
    eager, ours = language_models("llama")
    assert b"bandattn.compat" in bytes(dumps(ours.config))
    assert b"bandattn" not in bytes(dumps(eager.config))
    assert pickle.loads(dumps(ours.config)).to_dict() == eager.config.to_dict()


def test_a_graph_can_copy_a_config():
    """An encoder-decoder does, to make its cache."""
    config = language_models("llama")[1].config
    add = torch.compile(
        lambda x: x + copy.deepcopy(config).head_dim, fullgraph=True, backend="eager"
    )
    assert add(torch.zeros(())) == config.head_dim


def test_a_copy_leaves_a_wrapped_attention_function_in_place(monkeypatch):
    functions = transformers.AttentionInterface._global_mapping
    wrapped = partial(functions["bandattn"])
    monkeypatch.setitem(functions, "bandattn", wrapped)
    copy.deepcopy(language_models("llama")[1])
    assert functions["bandattn"] is wrapped
