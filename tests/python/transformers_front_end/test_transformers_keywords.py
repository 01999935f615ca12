"""No tensor that a layer passes is dropped."""

import pytest
import torch
import transformers

import bandattn
from tiny_models import assert_close, generated_logits, language_models, padded_batch


def attend(*arguments, **keywords):
    return transformers.AttentionInterface()["bandattn"](torch.nn.Module(), *arguments, **keywords)


def plain(q, k, v, bias=0, sinks=None):
    scores = q @ k.mT / q.shape[-1] ** 0.5 + bias
    logits = scores if sinks is None else torch.cat([scores, sinks], -1)
    weights = logits.softmax(-1)[..., : k.shape[2]]
    return (weights @ v).transpose(1, 2), weights


@pytest.mark.parametrize(
    "value",
    [torch.ones(2), [torch.ones(2)], {"a": (torch.ones(2),)}],
    ids=lambda x: type(x).__name__,
)
def test_an_unknown_tensor_is_refused_by_name(value):
    _, model = language_models("llama")
    with pytest.raises(ValueError, match="LlamaAttention passes the tensor `head_gates`"):
        model(torch.ones(1, 3, dtype=torch.long), head_gates=value)


def test_what_is_meant_for_the_loss_passes():
    tokens = torch.randint(2, 99, (2, 9))
    more = {"labels": tokens, "num_items_in_batch": torch.tensor(9), "token_type_ids": tokens * 0}
    eager, ours = (model(tokens, **more, note="text").loss for model in language_models("llama"))
    assert_close(ours, eager)


@pytest.fixture
def calls(monkeypatch):
    """The options of each call that a model makes."""
    seen = []

    def attention(*tensors, **options):
        seen.append(options)
        return bandattn.attention(*tensors, **options)

    monkeypatch.setattr("bandattn.compat.transformers._attention.attention", attention)
    return seen


def assert_lists_without_a_square_mask(calls):
    assert calls
    assert all("key_blocks" in x and ("mask" not in x or x["mask"].shape[2] == 1) for x in calls)


def deepseek_models(topk=5):
    sizes = {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8}
    sizes |= {"v_head_dim": 8, "num_key_value_heads": 4, "head_dim": 8, "first_k_dense_replace": 2}
    return language_models(
        "deepseek_v32", **sizes, index_topk=topk, index_n_heads=8, index_head_dim=16
    )


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("padding", ["none", "left"])
@torch.no_grad()
def test_selected_tokens(cache, padding, calls, monkeypatch):
    eager, ours = deepseek_models()
    batch = padded_batch(padding, 16)
    wanted = generated_logits(eager, batch, cache_implementation=cache)
    monkeypatch.delattr("transformers.masking_utils.build_selection_mask")
    assert_close(generated_logits(ours, batch, cache_implementation=cache), wanted)
    assert_lists_without_a_square_mask(calls)


@torch.no_grad()
def test_a_prefill_that_selects_much_of_its_keys_runs_under_a_mask(calls):
    for topk, form in ((20, "mask"), (6, "key_blocks")):
        tokens = torch.randint(2, 99, (1, 70))
        eager, ours = deepseek_models(topk)
        assert_close(ours(tokens).logits, eager(tokens).logits)
        assert calls[-1].keys() & {"mask", "key_blocks"} == {form}


def test_selected_tokens_train_and_compile():
    tokens = torch.randint(2, 99, (2, 12))
    eager, ours = deepseek_models()
    for model in (eager, ours):
        model(tokens, labels=tokens).loss.backward()
    assert_close(*(x.get_input_embeddings().weight.grad for x in (ours, eager)))
    compiled = torch.compile(ours, fullgraph=True, backend="eager")
    with torch.no_grad():
        assert_close(compiled(tokens, use_cache=False).logits, eager(tokens).logits)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("padding", ["none", "left"])
@torch.no_grad()
def test_selected_blocks(cache, padding, calls):
    eager, ours = language_models(
        "minimax_m3_vl_text",
        layer_types=["indexed_attention"] * 2,
        mlp_layer_types=["dense"] * 2,
        dense_intermediate_size=32,
        rotary_dim=8,
        **{"index_block_size": 2, "index_topk_blocks": 2, "index_n_heads": 2, "index_head_dim": 16},
    )
    batch = padded_batch(padding, 16)
    wanted = generated_logits(eager, batch, cache_implementation=cache)
    assert_close(generated_logits(ours, batch, cache_implementation=cache), wanted)
    assert_lists_without_a_square_mask(calls)


def test_selected_tokens_without_a_mask():
    q, k, v = torch.randn(3, 1, 2, 4, 8)
    indices = torch.tensor([[[0, -1], [1, 0], [2, 2], [3, 1]]])
    keeps = torch.tensor([[1.0, 0, 0, 0], [1, 1, 0, 0], [0, 0, 1, 0], [0, 1, 0, 1]])
    assert_close(attend(q, k, v, None, indices=indices)[0], plain(q, k, v, keeps.log())[0])


def test_blocks_of_an_unknown_size_are_refused():
    x = torch.randn(1, 2, 4, 8)
    with pytest.raises(ValueError, match=r"`block_indices`.* no index_block_size"):
        attend(x, x, x, None, block_indices=torch.zeros(1, 1, 4, 1, dtype=torch.long))


def test_a_sink_logit_for_each_token():
    leaves = [torch.randn(2, 3, 5, size, requires_grad=True) for size in (8, 8, 8, 1)]
    *qkv, sinks = leaves
    results = attend(*qkv, None, sinks=sinks, output_attentions=True), plain(*qkv, sinks=sinks)
    assert_close(*results)
    assert_close(*(torch.autograd.grad(out.square().sum(), leaves) for out, _ in results))


def test_queries_of_one_sequence_over_the_keys_of_several():
    q, k, v = torch.randn(1, 2, 3, 8), *torch.randn(2, 4, 2, 5, 8)
    assert_close(attend(q, k, v, None)[0], plain(q, k, v)[0])


@pytest.mark.parametrize("name", ["block_table", "k_cache", "v_cache"])
def test_a_paged_cache_outside_continuous_batching_is_refused(name):
    x = torch.randn(1, 2, 4, 8)
    with pytest.raises(ValueError, match=f"passes the tensor `{name}`"):
        attend(x, x, x, None, **{name: x})
