"""A model gives what it gives under its default attention, also where SDPA and eager differ."""

import copy

import pytest
import torch
import transformers

from tiny_models import assert_close, language_models, padded_batch, pair_of
from zoo.building import build_default, build_like
from zoo.configs import tiny_configs


def tiny(cls, *others):
    config = next(tiny_configs(cls.config_class))
    default = build_default(cls, config, seed=0)
    return default, *(build_like(default, config, name) for name in others)


@pytest.mark.parametrize(
    "form",
    ["loaded", "switched", "assigned", "copied", pytest.param("compiled", marks=pytest.mark.slow)],
)
@torch.no_grad()
def test_a_model_that_needs_sdpas_bool_mask(form):
    sdpa, eager, ours = tiny(transformers.NemotronAsrStreamingEncoder, "eager", "bandattn")
    features, real = torch.randn(2, 64, sdpa.config.num_mel_bins), torch.ones(2, 64, dtype=bool)
    real[0, 40:] = False
    wanted = sdpa(features, real).last_hidden_state
    assert not torch.allclose(eager(features, real).last_hidden_state, wanted, atol=0.1)
    if form == "switched":
        eager.set_attn_implementation("bandattn")
    elif form == "assigned":
        eager.config._attn_implementation = "bandattn"
    elif form == "copied":
        ours = copy.deepcopy(ours)
    elif form == "compiled":
        torch.compiler.reset()
        ours = torch.compile(ours, backend="eager")
    model = eager if form in ("switched", "assigned") else ours
    assert_close(model(features, real).last_hidden_state, wanted)


@pytest.mark.filterwarnings("ignore::bandattn.compat.transformers.NotUsedWarning")
@torch.no_grad()
def test_a_model_that_needs_eager_attentions_additive_mask():
    eager, ours = tiny(transformers.Gemma4AudioModel, "bandattn")
    features, real = torch.randn(2, 64, 128), torch.arange(64) < torch.tensor([[40], [64]])
    assert_close(*(model(features, real).last_hidden_state for model in (ours, eager)))


@pytest.mark.parametrize("padding", ["none", "right"])
@torch.no_grad()
def test_a_causal_mask_for_layers_that_are_not_causal(padding):
    """SDPA drops this model's mask unless there is padding."""
    sdpa, ours = tiny(transformers.Aimv2TextModel, "bandattn")
    batch = padded_batch(padding)
    assert_close(ours(**batch).last_hidden_state, sdpa(**batch).last_hidden_state)


@pytest.mark.parametrize("padding", [None, "none", "right"])
@torch.no_grad()
def test_a_router_that_reads_the_mask(padding):
    sizes = {"vocab_size": 99, "d_model": 32, "num_experts": 4, "init_std": 0.3}
    for side in ("encoder", "decoder"):
        sizes |= {f"{side}_layers": 1, f"{side}_sparse_step": 1, f"{side}_ffn_dim": 32}
    eager, ours = pair_of(transformers.NllbMoeConfig(**sizes), transformers.AutoModelForSeq2SeqLM)
    batch = padded_batch(padding) | {"decoder_input_ids": torch.randint(2, 99, (3, 5))}
    if padding is None:
        del batch["attention_mask"]
    assert_close(ours(**batch).logits, eager(**batch).logits)


@pytest.mark.parametrize("family", ["gemma2", "gpt_oss", "llama"])
def test_padding_tokens_that_see_no_key(family):
    """The last of them predicts the first real token, so they reach the loss. Gemma 2 and gpt-oss
    are eager by default, where such a token averages all values unless a sink takes its weight."""
    eager, ours = language_models(family)
    if family == "llama":
        eager.set_attn_implementation("sdpa")
    batch, found = padded_batch("left"), []
    for model in (eager, ours):
        result = model(**batch, labels=batch["input_ids"])
        gradients = torch.autograd.grad(result.loss, [*model.parameters()], materialize_grads=True)
        with torch.no_grad():
            found.append([result.logits, model(**batch).logits, *gradients])
    assert_close(found[1], found[0])


@torch.no_grad()
def test_a_padding_token_in_a_decode_step():
    tokens, real, found = torch.randint(2, 99, (2, 4)), torch.tensor([[0] * 4, [1] * 4]), []
    for model in language_models("gemma2"):
        cache = model(tokens[:, :3], real[:, :3]).cache
        found.append(model(tokens[:, 3:], real, cache=cache).logits)
    assert_close(found[1], found[0])


@torch.no_grad()
def test_padding_tokens_under_a_position_bias():
    sdpa, ours = tiny(transformers.T5Model, "bandattn")
    batch = padded_batch("left")
    inputs = batch | {f"decoder_{name}": x for name, x in batch.items()}
    assert_close(ours(**inputs).last_hidden_state, sdpa(**inputs).last_hidden_state)


def test_a_mask_of_an_integer_type_is_sdpas():
    """DiffusionGemma asks for the type of its token ids."""
    request = {"batch_size": 1, "q_length": 3, "kv_length": 3, "dtype": torch.int64}
    mask = transformers.AttentionMaskInterface()["bandattn"](**request, device="cpu")
    assert torch.equal(mask, torch.ones(1, 1, 3, 3, dtype=torch.bool).tril())


class HidesTheSecondKey(transformers.models.llama.modeling_llama.LlamaDecoderLayer):
    def forward(self, hidden_states, attention_mask, **keywords):
        attention_mask[:, :, 2:, 1] = False
        return super().forward(hidden_states, attention_mask, **keywords)


@torch.no_grad()
def test_a_model_that_assigns_to_its_mask_compiles(monkeypatch):
    monkeypatch.setattr(
        transformers.models.llama.modeling_llama, "LlamaDecoderLayer", HidesTheSecondKey
    )
    (sdpa, ours), batch = language_models("llama"), padded_batch("right")
    sdpa.set_attn_implementation("sdpa")
    torch.compiler.reset()
    for model in (ours, torch.compile(ours, fullgraph=True, backend="aot_eager")):
        assert_close(model(**batch).logits, sdpa(**batch).logits)
