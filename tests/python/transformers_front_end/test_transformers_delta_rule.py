"""The linear-attention layers of hybrid models. test_zoo.py has more of their types."""

import copy
import pickle

import pytest
import torch

import bandattn
from tiny_models import language_models

TOKENS = torch.arange(1, 25).reshape(2, 12)


@pytest.fixture
def models():
    layers = {"layer_types": ["linear_attention", "full_attention"]}
    heads = {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
    sizes = {"linear_key_head_dim": 16, "linear_value_head_dim": 8}
    return language_models("qwen3_5_text", **layers, **heads, **sizes)


def counted(run):
    before = bandattn.call_count("delta_rule")
    return run(), bandattn.call_count("delta_rule") - before


def logits_and_calls(model):
    with torch.no_grad():
        return counted(lambda: model(TOKENS).logits)


def test_only_the_model_that_asks_runs_on_us(models):
    (wanted, eager_calls), (got, calls) = map(logits_and_calls, models)
    assert (eager_calls, calls) == (0, 1)
    torch.testing.assert_close(got, wanted, rtol=0, atol=2e-5)


def test_generation(models):
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    wanted = models[0].generate(TOKENS, **options)
    got, calls = counted(lambda: models[1].generate(TOKENS, **options))
    assert calls == 4
    torch.testing.assert_close(got.logits, wanted.logits, rtol=0, atol=2e-5)


def test_it_follows_a_switch_a_copy_and_autocast(models):
    eager, ours = models
    assert logits_and_calls(pickle.loads(pickle.dumps(ours)))[1] == 1
    with torch.autocast("cpu"):
        assert logits_and_calls(ours)[1] == 1
    other = copy.deepcopy(ours)
    other.set_attn_implementation("eager")
    eager.set_attn_implementation("bandattn")
    assert [logits_and_calls(model)[1] for model in (other, ours, eager)] == [0, 1, 1]


def test_gradients_and_training_stay_with_transformers(models):
    gradients = []
    for model in models:
        loss, calls = counted(lambda model=model: model(TOKENS, labels=TOKENS).loss)
        assert calls == 0
        gradients += torch.autograd.grad(loss, model.model.layers[0].linear_attn.A_log)
    torch.testing.assert_close(*gradients)
    assert logits_and_calls(models[1].train())[1] == 0


def test_a_compiled_graph_has_transformers_own_rule(models):
    eager, ours = models
    got, calls = logits_and_calls(torch.compile(ours, backend="eager", fullgraph=True))
    assert calls == 0
    torch.testing.assert_close(got, logits_and_calls(eager)[0], rtol=0, atol=2e-5)
