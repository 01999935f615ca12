"""Small random-weight models give eager attention's logits."""

import pytest
import torch
import transformers
from transformers import masking_utils

from definition import assert_defined
from tiny_models import (
    FAMILIES,
    WINDOW,
    assert_close,
    generated_logits,
    language_models,
    padded_batch,
    pair_of,
)


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize(("padding", "length"), [("none", 3), ("none", 13), ("left", 13)])
def test_decoding_past_the_window(family, cache, padding, length, forbid_dense_masks):
    eager, ours = language_models(family)
    batch = padded_batch(padding, length)
    wanted = generated_logits(eager, batch, cache_implementation=cache)
    forbid_dense_masks()
    assert_close(generated_logits(ours, batch, cache_implementation=cache), wanted)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("padding", ["left", "right", "holes"])
def test_padded_prefill_then_more(family, padding, forbid_dense_masks):
    """After right padding, the new tokens leave a hole in the cache."""
    batch, more = padded_batch(padding), torch.randint(2, 99, (3, 5))
    real = torch.cat([batch["attention_mask"], torch.ones_like(more)], 1)
    logits = []
    for model in language_models(family):
        first = model(**batch, use_cache=True)
        second = model(more, attention_mask=real, cache=first.cache)
        logits.append(torch.cat([first.logits, second.logits], 1)[real.bool()])
        forbid_dense_masks()
    assert_close(logits[1], logits[0])


@pytest.mark.parametrize("family", ["llama", "gpt_oss"])
def test_a_users_4d_mask(family):
    eager, ours = language_models(family)
    tokens = torch.randint(2, 99, (2, 20))
    keeps = (torch.rand(2, 1, 20, 20) < 0.5) | torch.eye(20, dtype=torch.bool)
    additive = torch.where(keeps, 0, torch.finfo(torch.float32).min)
    wanted = eager(tokens, attention_mask=additive).logits
    assert_close(ours(tokens, attention_mask=additive).logits, wanted)
    assert_close(ours(tokens, attention_mask=keeps).logits, wanted)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_a_float64_model(family):
    """Eager attention's softmax is in f32, where it gives NaN for a row that sees no key."""
    batch = padded_batch("right")
    eager, ours = (model.double()(**batch).logits for model in language_models(family))
    assert ours.isfinite().all()
    assert_close(ours[:2], eager[:2])


def test_a_mask_function_that_is_not_a_band():
    logits = []
    for model in language_models("llama"):
        embeds = torch.randn(1, 21, 32, generator=torch.Generator().manual_seed(0))
        mask = masking_utils.create_causal_mask(
            model.config, embeds, None, None, and_mask_function=lambda b, h, i, j: (i - j) % 3 == 0
        )
        logits.append(model(inputs_embeds=embeds, attention_mask=mask).logits)
    assert_close(logits[1], logits[0])


def test_a_causal_layer_that_builds_no_mask():
    layer = torch.nn.Module()
    layer.is_causal = True
    q, k, v = (torch.randn(1, 2, length, 8) for length in (3, 9, 9))
    out, _ = transformers.AttentionInterface()["bandattn"](layer, q, k, v, None, sliding_window=4)
    assert_defined(out, *(x.transpose(1, 2) for x in (q, k, v)), window=4)


def test_a_model_with_its_own_attention_code():
    config = transformers.BloomConfig(vocab_size=99, hidden_size=32, n_layer=2, n_head=4)
    eager, ours = pair_of(config)
    batch = padded_batch("left")
    assert_close(ours(**batch).logits, eager(**batch).logits)


def test_an_encoder_with_a_window_both_ways(forbid_dense_masks):
    config = transformers.ModernBertConfig(
        vocab_size=99,
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=3,
        num_attention_heads=2,
        local_attention=WINDOW,
        initializer_range=0.5,
        pad_token_id=0,
    )
    eager, ours = pair_of(config, transformers.AutoModel)
    batch = padded_batch("right", 30)
    real = batch["attention_mask"].bool()
    wanted = eager(**batch).last_hidden_state[real]
    forbid_dense_masks()
    assert_close(ours(**batch).last_hidden_state[real], wanted)


@pytest.mark.parametrize("padding", ["none", "right"])
@pytest.mark.parametrize("family", ["bart", "t5"])
def test_cross_attention(family, padding):
    sizes = {
        "bart": {
            "encoder_layers": 1,
            "decoder_layers": 2,
            "init_std": 0.3,
            "forced_eos_token_id": None,
        },
        "t5": {"num_layers": 2, "d_ff": 32},
    }
    config = transformers.AutoConfig.for_model(
        family,
        vocab_size=99,
        d_model=32,
        decoder_start_token_id=1,
        eos_token_id=None,
        **sizes[family],
    )
    eager, ours = pair_of(config, transformers.AutoModelForSeq2SeqLM)
    batch = padded_batch(padding)
    assert_close(generated_logits(ours, batch), generated_logits(eager, batch))


def test_a_mask_that_the_model_computes_with():
    """T5Gemma 2 concatenates its two masks, so one that hides nothing must still have its shape."""
    config = transformers.LlamaConfig(attn_implementation="bandattn")
    embeds, keys = torch.zeros(2, 3, 8), torch.zeros(2, 5, 8)
    mask = masking_utils.create_bidirectional_mask(
        config, embeds, None, keys, allow_is_bidirectional_skip=False
    )
    assert torch.equal(torch.cat([mask, mask], -1), torch.zeros(2, 1, 3, 10))
