"""Small random-weight models give eager attention's gradients and weights."""

from itertools import product

import pytest
import torch
import transformers

from tiny_models import FAMILIES, assert_close, language_models, padded_batch, pair_of

LENGTHS = [11, 1, 19, 6]


def parameter_gradients(model, loss):
    names, parameters = zip(*model.named_parameters(), strict=True)
    found = torch.autograd.grad(loss, parameters, materialize_grads=True)
    return dict(zip(names, found, strict=True))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("padding", ["none", "holes"])
def test_every_parameters_gradient(family, padding, forbid_dense_masks):
    batch, found = padded_batch(padding, 20), []
    for model in language_models(family):
        logits = model.train()(**batch).logits[batch["attention_mask"].bool()]
        found.append(parameter_gradients(model, logits.logsumexp(-1).mean()))
        forbid_dense_masks()
    assert_close(found[1], found[0])
    for name, gradient in found[1].items():
        if name.endswith(("sinks", "q_proj.weight")):
            assert gradient.abs().max() > 1e-3, name


@pytest.mark.parametrize(
    ("family", "told_by"),
    [
        *product(["gpt_oss", "llama", "llama4_text"], ["positions", "lengths"]),
        *product(["gpt_oss", "llama"], ["positions and a cache", "positions and a mask"]),
    ],
)
def test_packed_documents_never_see_each_other(family, told_by, forbid_dense_masks):
    eager, ours = language_models(family)
    tokens = torch.randint(2, 99, (1, sum(LENGTHS)))
    wanted = torch.cat([eager(part).logits for part in tokens.split(LENGTHS, 1)], 1)

    inputs = {"position_ids": torch.cat([torch.arange(n) for n in LENGTHS])[None]}
    if told_by == "lengths":  # rotary embeddings are relative, so positions need not restart
        starts = torch.tensor([0, *LENGTHS], dtype=torch.int32).cumsum(0)
        inputs = {"cu_seq_lens_q": starts, "cu_seq_lens_k": starts}
    if "mask" in told_by:
        inputs["attention_mask"] = torch.ones_like(tokens)
    forbid_dense_masks()
    logits = ours(tokens, use_cache="cache" in told_by, **inputs).logits
    assert_close(logits, wanted)
    assert_close(
        parameter_gradients(ours, logits.square().mean()),
        parameter_gradients(eager, wanted.square().mean()),
    )


def test_rows_that_are_packed_differently_and_padded():
    eager, ours = language_models("gpt_oss")
    tokens, real = torch.randint(2, 99, (2, 20)), torch.ones(2, 20, dtype=torch.long)
    real[1, 17:] = 0
    lengths = [12, 8, 3, 14, 3]
    wanted = torch.cat([eager(part).logits for part in tokens.view(1, 40).split(lengths, 1)], 1)
    inputs = dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), torch.tensor([0, 12, 20, 23, 37]))
    logits = ours(tokens, attention_mask=real, **inputs).logits
    assert_close(logits.view(1, 40, -1)[:, :37], wanted[:, :37])


def test_packed_cross_attention():
    attend = transformers.AttentionInterface()["bandattn"]
    layer, (q, k, v) = torch.nn.Module(), (torch.randn(1, 2, n, 8) for n in (5, 9, 9))
    lengths = {"cu_seq_lens_q": torch.tensor([0, 2, 5]), "cu_seq_lens_k": torch.tensor([0, 6, 9])}
    parts = [
        attend(layer, *x)[0]
        for x in zip(q.split([2, 3], 2), k.split([6, 3], 2), v.split([6, 3], 2), strict=True)
    ]
    assert_close(attend(layer, q, k, v, **lengths)[0], torch.cat(parts, 1))
    with pytest.raises(ValueError, match="in causal or windowed attention be equal"):
        attend(layer, q, k, v, is_causal=True, **lengths)


@pytest.mark.parametrize("family", ["gpt_oss", "gemma2"])
def test_attention_weights_and_their_gradients(family):
    tokens, found = torch.randint(2, 99, (1, 1030)), []
    for model in language_models(family):
        weights = torch.stack(model(tokens, output_attentions=True).attentions)
        found.append(
            {"weights": weights, **parameter_gradients(model, weights.square().sum(-1).mean())}
        )
    assert_close(found[1], found[0])


def test_a_learned_position_bias():
    config = transformers.T5Config(
        vocab_size=99, d_model=32, num_layers=2, d_ff=32, dropout_rate=0.0, decoder_start_token_id=1
    )
    batch, labels = padded_batch("right"), torch.randint(2, 99, (3, 7))
    eager, ours = (
        parameter_gradients(model, model.train()(**batch, labels=labels).loss)
        for model in pair_of(config, transformers.AutoModelForSeq2SeqLM)
    )
    assert_close(ours, eager)
    assert all(ours[name].any() for name in ours if "relative_attention_bias" in name)


def test_dropout_with_gradient_checkpointing():
    _, model = language_models("llama")
    for layer in model.model.layers:
        layer.self_attn.attention_dropout = 0.5
    tokens, found = torch.randint(2, 99, (2, 20)), []
    for seed, checkpoints in ((0, False), (0, True), (1, True)):
        if checkpoints:
            model.gradient_checkpointing_enable()
        torch.manual_seed(seed)
        found.append(
            parameter_gradients(model, model.train()(tokens, labels=tokens).loss)["lm_head.weight"]
        )
    assert torch.equal(found[0], found[1])
    assert not torch.equal(found[1], found[2])
