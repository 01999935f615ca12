"""The in-place cache gives eager attention's logits, and does not copy."""

import copy

import pytest
import torch

from bandattn import _core
from bandattn.compat.transformers import InPlaceCache
from bandattn.compat.transformers._loans import CachedStates
from tiny_models import (
    FAMILIES,
    WINDOW,
    assert_close,
    generated_logits,
    language_models,
    padded_batch,
)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("padding", ["none", "left", "holes"])
@pytest.mark.parametrize("spare", [1, 64])
def test_decoding_past_the_window(family, padding, spare):
    eager, ours = language_models(family)
    batch = padded_batch(padding)
    batch["attention_mask"][:, -1] = 1
    wanted = generated_logits(eager, batch)
    for model in (ours, eager):
        cache = InPlaceCache(model.config, capacity=4, spare=spare)
        assert_close(generated_logits(model, batch, cache=cache), wanted)


@torch.no_grad()
def test_decode_writes_in_place_and_reads_the_ring(monkeypatch):
    _, model = language_models("gpt_oss")
    cache = InPlaceCache(model.config, capacity=50, spare=3, dtype=torch.float16)
    model(torch.ones(1, 20, dtype=torch.long), cache=cache)
    before = [layer.storages[0].data.data_ptr() for layer in cache.layers]
    monkeypatch.delattr(CachedStates, "build")
    for _ in range(10):
        model(torch.ones(1, 3, dtype=torch.long), cache=cache)
    assert [layer.storages[0].data.data_ptr() for layer in cache.layers] == before
    assert [layer.storages[0].data.shape[1] for layer in cache.layers] == [WINDOW + 2, 50]
    assert cache.layers[1].keys.dtype == torch.float16


def test_beam_search():
    eager, ours = language_models("gemma3_text")
    options = {**padded_batch("left"), "num_beams": 3, "max_new_tokens": 12}
    assert torch.equal(
        ours.generate(**options, cache=InPlaceCache(ours.config)), eager.generate(**options)
    )


@torch.no_grad()
def test_chunks_and_taking_tokens_back():
    eager, ours = language_models("gpt_oss")
    tokens, cache = torch.randint(2, 99, (2, 60)), InPlaceCache(ours.config, spare=4)
    wanted = eager(tokens).logits
    for first, last in ((0, 18), (18, 21), (19, 40), (36, 37), (37, 60)):
        cache.crop(first - cache.get_seq_length())
        assert_close(ours(tokens[:, first:last], cache=cache).logits, wanted[:, first:last])
    assert torch.equal(copy.deepcopy(cache).layers[0].keys, cache.layers[0].keys)
    with pytest.raises(ValueError, match="larger `spare`"):
        cache.crop(-5)
    cache.reset()
    assert_close(ours(tokens, cache=cache).logits, wanted)


def test_assisted_generation():
    eager, ours = language_models("mistral")
    options = {"input_ids": torch.randint(2, 9, (1, 30)), "max_new_tokens": 30}
    out = ours.generate(**options, cache=InPlaceCache(ours.config), prompt_lookup_num_tokens=4)
    assert torch.equal(out, eager.generate(**options))


STORED_AS = [
    {"k_format": "q8_0", "v_format": "q4_0"},
    {"dtype": torch.int8},
    {"dtype": torch.float8_e4m3fn, "k_format": "q8_0"},
    {"v_format": "q8_0"},
]


@pytest.mark.parametrize("stored_as", STORED_AS)
@torch.no_grad()
def test_a_quantised_cache_is_read_in_place(stored_as, monkeypatch):
    """Eager attention reads a copy of the same cache as floats. Each model has one layer, so that
    both quantise the same numbers."""
    for kind in ("sliding_attention", "full_attention"):
        models = language_models("qwen3", head_dim=32, num_hidden_layers=1, layer_types=[kind])
        eager, ours = models
        caches = [InPlaceCache(x.config, capacity=4, spare=3, **stored_as) for x in models]
        tokens = torch.randint(2, 99, (2, 40))
        unquantised = eager(tokens).logits
        for first, last in ((0, 18), (18, 19), (19, 21), (21, 40)):
            wanted = eager(tokens[:, first:last], cache=caches[0]).logits
            with monkeypatch.context() as patch:
                patch.delattr(CachedStates, "build")
                assert_close(ours(tokens[:, first:last], cache=caches[1]).logits, wanted)
            assert 0 < (wanted - unquantised[:, first:last]).norm() < 0.2 * wanted.norm()
        assert caches[1].layers[0].storages[1].data.itemsize == 1


def test_beam_search_reorders_the_scales_too():
    eager, ours = language_models("gemma3_text")
    options = {**padded_batch("left"), "num_beams": 3, "max_new_tokens": 6}
    options |= {"return_dict_in_generate": True, "output_scores": True}
    found = ours.generate(**options, cache=InPlaceCache(ours.config, dtype=torch.int8))
    wanted = eager.generate(**options)
    assert torch.equal(found.sequences, wanted.sequences)
    torch.testing.assert_close(found.sequences_scores, wanted.sequences_scores, atol=0.02, rtol=0)


def test_what_cannot_be_stored_is_refused():
    _, model = language_models("llama")
    with pytest.raises(TypeError, match="dtype is 'q8_0'"):
        InPlaceCache(model.config, dtype="q8_0")
    with pytest.raises(ValueError, match="v_format is 'q6_k'"):
        InPlaceCache(model.config, v_format="q6_k")
    with pytest.raises(ValueError, match="head size is 16: q8_0 needs a multiple of 32"):
        generated_logits(
            model, padded_batch("none"), cache=InPlaceCache(model.config, k_format="q8_0")
        )


@pytest.mark.parametrize(("family", "plain_steps"), [("llama", 30), ("mistral", 30), ("gemma2", 0)])
def test_a_plain_decode_step_takes_the_short_way(family, plain_steps, monkeypatch):
    """Gemma 2 has a softcap. Mistral's window hides nothing that its cache has kept."""
    eager, ours = language_models(family)
    step, calls = _core.step, []
    monkeypatch.setattr(_core, "step", lambda arguments: calls.append(step(arguments)))
    batch = padded_batch("none")
    assert_close(generated_logits(ours, batch), generated_logits(eager, batch))
    assert len(calls) == plain_steps
