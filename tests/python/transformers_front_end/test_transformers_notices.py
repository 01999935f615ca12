"""The user can see whether a model runs on bandattn."""

import copy
import pickle
import warnings

import pytest
import torch
import transformers

import bandattn
from bandattn.compat.transformers import NotUsedWarning
from tiny_models import language_models

TOKENS = torch.ones(1, 3, dtype=torch.long)
SMALL = {"vocab_size": 9, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.fixture(autouse=True)
def _warnings_are_errors():
    with warnings.catch_warnings():
        warnings.simplefilter("error", NotUsedWarning)
        yield


def load(family, attention="bandattn", **fields):
    config = transformers.AutoConfig.for_model(family, **SMALL | fields)
    return transformers.AutoModel.from_config(config, attn_implementation=attention)


def test_calls_are_counted_and_a_model_that_makes_them_is_quiet():
    eager, ours = language_models("llama")
    for model, calls in (
        (eager, 0),
        (ours, 2),
        (copy.deepcopy(ours), 2),
        (pickle.loads(pickle.dumps(ours)), 2),
    ):
        before = bandattn.call_count()
        model(TOKENS)
        assert bandattn.call_count() - before == calls


@pytest.mark.parametrize(
    ("family", "layer"),
    [
        ("bloom", "BloomAttention"),
        ("git", "GitSelfAttention"),
        ("data2vec-vision", "Data2VecVisionSelf"),
    ],
)
def test_a_model_with_its_own_attention_code_warns_when_it_loads(family, layer):
    with pytest.warns(NotUsedWarning, match=f"attends by itself in {layer}"):
        load(family)
    load(family, "eager")


def test_a_model_that_never_calls_us_warns_once():
    model = load("mamba")
    with pytest.warns(NotUsedWarning, match="MambaModel .* never called bandattn"):
        model(TOKENS)
    model(TOKENS)


def test_switching_a_loaded_model():
    model = load("llama", "eager")
    model.set_attn_implementation("bandattn")
    model.layers = model.layers[:0]
    with pytest.warns(NotUsedWarning, match="never called bandattn"):
        model(TOKENS)


def test_whisper_returns_to_bandattn_after_the_times_of_words():
    sizes = {"vocab_size": 99, "d_model": 16, "max_source_positions": 16, "num_mel_bins": 4}
    for side in ("encoder", "decoder"):
        sizes |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 16}
    ids = dict.fromkeys(("pad_token_id", "bos_token_id", "decoder_start_token_id"), 1)
    config = transformers.WhisperConfig(**sizes, **ids, eos_token_id=2, begin_suppress_tokens=None)
    model = transformers.AutoModelForSpeechSeq2Seq.from_config(
        config, attn_implementation="bandattn"
    ).eval()
    model.generation_config.alignment_heads = [[0, 0]]
    features, options = torch.randn(1, 4, 32), {"max_new_tokens": 4, "min_new_tokens": 4}
    with pytest.warns(NotUsedWarning, match='this call uses "eager"') as caught:
        timed = model.generate(features, **options, return_token_timestamps=True)
    assert [warning.category for warning in caught].count(NotUsedWarning) == 1
    before = bandattn.call_count()
    assert torch.equal(model.generate(features, **options), timed["sequences"])
    assert bandattn.call_count() > before


def test_a_switch_behind_the_models_back_warns_and_a_chosen_one_does_not():
    chosen, changed = load("llama"), load("llama")
    chosen.set_attn_implementation("sdpa")
    chosen(TOKENS)
    changed.config._attn_implementation = "sdpa"
    with pytest.warns(NotUsedWarning, match='config has been changed, and this call uses "sdpa"'):
        changed(TOKENS)
    changed(TOKENS)
