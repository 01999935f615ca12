"""The in-place cache gives eager attention's logits, and does not copy."""

import copy

import pytest
import torch

from bandattn.compat.transformers import InPlaceCache
from bandattn.compat.transformers._cache import RingWindow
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
    before = [layer.buffers[0].data_ptr() for layer in cache.layers]
    monkeypatch.delattr(RingWindow, "build")
    for _ in range(10):
        model(torch.ones(1, 3, dtype=torch.long), cache=cache)
    assert [layer.buffers[0].data_ptr() for layer in cache.layers] == before
    assert [layer.buffers[0].shape[1] for layer in cache.layers] == [WINDOW + 2, 50]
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
