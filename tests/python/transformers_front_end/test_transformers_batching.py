"""Continuous batching gives eager attention's tokens, and decodes on the paged cache in place."""

import pytest
import torch
from transformers import ContinuousBatchingConfig, GenerationConfig

import bandattn
from bandattn.compat.transformers import _pages
from tiny_models import language_models

LATENTS = {"kv_lora_rank": 8, "q_lora_rank": 8, "v_head_dim": 8, "num_key_value_heads": 4}
LATENTS |= {"qk_rope_head_dim": 16, "qk_nope_head_dim": 8, "first_k_dense_replace": 2}


@pytest.mark.parametrize(
    ("family", "paged"),
    [
        ("llama", True),
        ("diffllama", True),  # it changes the values after the cache's update, and attends twice
        ("jetmoe", True),  # it repeats the keys and values
        ("doge", False),  # it computes with its mask
        ("mistral", False),
        ("gemma2", False),
        ("gpt_oss", False),
        ("deepseek_v3", False),
    ],
)
def test_generate_batch(family, paged, monkeypatch):
    eager, ours = language_models(family, **LATENTS if family == "deepseek_v3" else {})
    prompts = [torch.randint(2, 99, (length,)).tolist() for length in (3, 29, 1, 12, 20)]
    prompts.append(prompts[1][:17])  # it shares cached pages with an earlier prompt
    options = {"max_new_tokens": 11, "do_sample": False}
    wanted = [eager.generate(torch.tensor([p]), **options)[0, len(p) :].tolist() for p in prompts]

    pools = []

    def append(k_cache, *arguments, **keywords):
        pools.append(k_cache)
        bandattn.append(k_cache, *arguments, **keywords)

    monkeypatch.setattr(_pages, "append", append)
    if family == "llama":
        monkeypatch.delattr(_pages.PagedStates, "build")
    before = bandattn.call_count()
    # So few tokens in a batch cut the long prompts into chunks, and mix them with decode steps.
    sizes = ContinuousBatchingConfig(page_size=4, num_blocks=64, max_batch_tokens=16)
    results = ours.generate_batch(
        prompts,
        generation_config=GenerationConfig(**options, eos_token_id=-1),
        continuous_batching_config=sizes,
    )
    assert [result.generated_tokens for result in results.values()] == wanted
    assert bandattn.call_count() - before >= 2 * 11
    assert bool(pools) == paged
    assert all(pool.shape[1] == 4 for pool in pools)


@pytest.mark.parametrize("exact", [True, False])
def test_gathering_the_pages(exact, monkeypatch):
    """On a GPU and in a graph the number of tokens is not read, and spare ones follow."""
    monkeypatch.setattr(_pages, "can_read_values", lambda: exact)
    pool, table = torch.randn(5, 2, 3, 4), torch.tensor([[4, 1], [2, -1], [-1, -1]])
    states = _pages.PagedStates.of(pool, table, torch.tensor([0, 3, 4, 4], dtype=torch.int32))
    assert states.shape == (1, 3, 4 if exact else 12, 4)
    wanted = torch.cat([pool[4], pool[1, :1], pool[2, :1]])
    assert torch.equal(states[0, :, :4].transpose(0, 1), wanted)
