"""A tensor that the in-place cache hands out behaves as one from DynamicCache does."""

import copy
import pickle
import random

import pytest
import torch
import transformers

from bandattn.compat.transformers import InPlaceCache
from tiny_models import (
    SIZES,
    SLIDING,
    WINDOW,
    assert_close,
    generated_logits,
    language_models,
    padded_batch,
)

CONFIG = transformers.Gemma3TextConfig(**SIZES, **SLIDING)
STORED_AS = [{}, {"dtype": torch.int8}, {"k_format": "q8_0"}]
RING, GROWING = 0, 1


def states(tokens):
    """Whole numbers up to 127, which each format stores exactly."""
    x = torch.randint(-127, 128, (2, 2, 2, tokens, 32)).float()
    x[..., 0] = 127
    return x


def layers(kind, **options):
    caches = InPlaceCache(CONFIG, **options), transformers.DynamicCache(config=CONFIG)
    return [cache.layers[kind] for cache in caches]


@pytest.mark.parametrize("kind", [RING, GROWING])
@pytest.mark.parametrize("stored_as", STORED_AS, ids=str)
@pytest.mark.parametrize("name", ["keys", "values"])
def test_a_write_is_kept_and_a_reference_keeps_its_values(kind, stored_as, name):
    layer, _ = layers(kind, **stored_as)
    layer.update(*states(WINDOW))
    getattr(layer, name)[:, :, -1:] = 0
    assert not getattr(layer, name)[:, :, -1].any()
    held = [getattr(layer, name), getattr(layer, name)[0].detach().numpy()]
    wanted = copy.deepcopy(held)
    assert not layer.update(*states(1))[name == "values"][:, :, -2].any()
    layer.crop(-3)
    for _ in range(80):
        layer.update(*states(1))
    torch.testing.assert_close(held, wanted, rtol=0, atol=0)


@pytest.mark.parametrize("kind", [RING, GROWING])
@pytest.mark.parametrize("stored_as", STORED_AS, ids=str)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_random_histories(kind, stored_as, mode):
    rng, pair, held = random.Random(0), layers(kind, capacity=2, spare=3, **stored_as), []
    with mode():
        for step in range(150):
            action = rng.choice(["update", "update", "look", "write", "assign", "reorder", "copy"])
            name, count = rng.choice(["keys", "values"]), rng.choice([1, 1, 2, 13])
            if action == "update" or step == 0:
                new = states(count)
                results = [layer.update(*new.clone())[name == "values"] for layer in pair]
                held.append(results)
            elif action == "look":
                held.append([getattr(layer, name)[:, 1:] for layer in pair])
            elif action == "write":
                for x in rng.choice(held[-3:]):
                    x[:, :, -1, 1:9] = step % 100
            elif action == "assign":
                for layer in pair:
                    setattr(layer, name, -getattr(layer, name))
            elif action == "reorder":
                for layer in pair:
                    layer.reorder_cache(torch.tensor([1, 0]))
            else:
                pair[1] = copy.deepcopy(pair[1])
                pair[0] = rng.choice([copy.copy, lambda x: pickle.loads(pickle.dumps(x))])(pair[0])
            held = held[-6:]
            if step % 10 == 0:  # seldom, since looking builds what was lazy
                for ours, dynamic in (*held, [layer.keys for layer in pair]):
                    assert torch.equal(ours, dynamic), step
                assert torch.equal(*(layer.values for layer in pair)), step


def test_keys_of_another_shape_are_refused():
    layer, _ = layers(GROWING)
    layer.update(*states(5))
    with pytest.raises(ValueError, match="only keys or values of the shape that it holds"):
        layer.keys = layer.keys[:, :, :3]


@torch.no_grad()
def test_a_model_sees_what_was_written():
    tokens, found = torch.randint(2, 99, (2, 14)), []
    for model, kind in zip(
        language_models("gemma3_text"), (transformers.DynamicCache, InPlaceCache), strict=True
    ):
        cache = model(tokens[:, :13], cache=kind(config=model.config)).cache
        for layer in cache.layers:
            layer.keys[:, :, -2:] = 0
            layer.values *= 2
        found.append(model(tokens[:, 13:], cache=cache).logits)
    assert_close(found[1], found[0])


@pytest.mark.parametrize("family", ["gemma2", "diffllama"])
@pytest.mark.parametrize("attention", ["bandattn", "eager"])
def test_generation_never_moves_the_cache(family, attention):
    model = language_models(family)[attention == "bandattn"]
    cache, addresses = InPlaceCache(model.config), set()
    model.register_forward_hook(
        lambda *_: addresses.update(x.data.data_ptr() for y in cache.layers for x in y.storages)
    )
    model.generate(torch.ones(1, 5, dtype=torch.long), max_new_tokens=12, cache=cache)
    assert len(addresses) == 4


@pytest.mark.filterwarnings("ignore::bandattn.compat.transformers.NotUsedWarning")
def test_a_model_with_its_own_attention_code_can_view_its_keys():
    (eager, ours), batch = language_models("gpt_neox_japanese", head_dim=8), padded_batch("left")
    found = generated_logits(ours, batch, cache=InPlaceCache(ours.config))
    assert_close(found, generated_logits(eager, batch))
