"""Whole models compile into one graph and export, and their attention stays a band."""

import pytest
import torch
from torch import func

import bandattn
from bandattn.compat.transformers import InPlaceCache
from tiny_models import assert_close, generated_logits, language_models, padded_batch


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def inputs(padding, length=13):
    batch = padded_batch(padding, length)
    real = batch["attention_mask"].bool()
    return {"input_ids": batch["input_ids"]} if padding == "none" else batch, real


def compiled(function, **options):
    return torch.compile(function, fullgraph=True, backend="aot_eager", **options)


@pytest.mark.parametrize("family", [pytest.param("qwen2", marks=pytest.mark.slow), "gemma2"])
@pytest.mark.parametrize("paddings", [["none"], ["left", "holes"]], ids=str)
@pytest.mark.parametrize("use_cache", [False, True])
@torch.no_grad()
def test_one_graph_serves_any_padding(family, paddings, use_cache, forbid_dense_masks):
    eager, ours = language_models(family)
    batches = [inputs(padding) for padding in paddings]
    wanted = [eager(**batch).logits[real] for batch, real in batches]
    forbid_dense_masks()
    run, stances = compiled(ours), ("default", "fail_on_recompile")
    for (batch, real), logits, stance in zip(batches, wanted, stances, strict=False):
        before = bandattn.call_count()
        with torch.compiler.set_stance(stance):
            assert_close(run(**batch, use_cache=use_cache).logits[real], logits)
        assert bandattn.call_count() - before == 2


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("padding", ["none", "holes"])
@torch.no_grad()
def test_export_for_any_length(strict, padding, forbid_dense_masks):
    eager, ours = language_models("qwen2")
    (example, _), (batch, real) = (
        inputs("none" if padding == "none" else "left"),
        inputs(padding, 21),
    )
    wanted = eager(**batch).logits[real]
    forbid_dense_masks()
    shapes = {name: {1: torch.export.Dim.DYNAMIC} for name in example} | {"use_cache": None}
    program = torch.export.export(
        ours, (), {**example, "use_cache": False}, dynamic_shapes=shapes, strict=strict
    )
    assert str(program.graph).count("target=torch.ops.bandattn.attention") == 2
    assert_close(program.module()(**batch, use_cache=False).logits[real], wanted)


@pytest.mark.parametrize("family", ["llama", pytest.param("llama4_text", marks=pytest.mark.slow)])
@pytest.mark.parametrize("told_by", ["positions", "positions and a mask", "lengths"])
def test_compiled_training_on_packed_documents(family, told_by):
    eager, ours = language_models(family)
    tokens, lengths = torch.randint(2, 99, (1, 23)), [5, 18]
    wanted = torch.cat([eager(part).logits for part in tokens.split(lengths, 1)], 1)
    told = {"position_ids": torch.cat([torch.arange(n) for n in lengths])[None]}
    if told_by == "lengths":
        told = dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), torch.tensor([0, 5, 23]))
    if "mask" in told_by:
        told["attention_mask"] = torch.ones_like(tokens)
        if family == "llama4_text":  # only flash attention would split this row, and it has none
            wanted = eager(tokens, use_cache=False, **told).logits
    logits = compiled(ours)(tokens, use_cache=False, **told).logits
    assert_close(logits, wanted)
    assert_close(
        *(
            torch.autograd.grad(x.square().mean(), model.get_input_embeddings().weight)
            for x, model in ((logits, ours), (wanted, eager))
        )
    )


@pytest.mark.parametrize("family", ["qwen2", "gemma2"])
def test_generating_with_a_static_cache_and_a_compiled_forward(family, forbid_dense_masks):
    eager, ours = language_models(family)
    batch = padded_batch("left")
    wanted = generated_logits(eager, batch)
    forbid_dense_masks()
    ours.forward = compiled(ours.forward)
    assert_close(generated_logits(ours, batch, cache_implementation="static"), wanted)


@pytest.mark.parametrize("assigns", [False, True])
@torch.no_grad()
def test_a_model_that_changes_its_mask_in_place(assigns):
    def hide_the_second_key(layer, arguments, keywords):
        if assigns:
            keywords["attention_mask"][:, :, 2:, 1] = -torch.inf
        else:
            keywords["attention_mask"][:, :, 2:, 1].fill_(-torch.inf)

    eager, ours = language_models("llama")
    for model in (eager, ours):
        model.model.layers[0].register_forward_pre_hook(hide_the_second_key, with_kwargs=True)
    tokens = torch.randint(2, 99, (2, 9))
    assert_close(ours(tokens).logits, eager(tokens).logits)
    if assigns:  # dynamo hides an assignment from us, and it must not be lost silently
        with pytest.raises(RuntimeError, match="assigns to elements of its attention mask"):
            torch.compile(ours, fullgraph=True, backend="eager")(tokens)
        with pytest.raises(RuntimeError, match="more than one element of the written-to tensor"):
            compiled(ours)(tokens)
    else:
        assert_close(compiled(ours)(tokens).logits, eager(tokens).logits)


@pytest.mark.parametrize(("family", "padding"), [("llama", "right"), ("gemma2", "left")])
def test_per_sample_gradients(family, padding):
    batch, found = padded_batch(padding), []
    for model in language_models(family):

        def loss(parameters, tokens, real, model=model):
            logits = func.functional_call(model, parameters, (tokens[None], real[None])).logits
            return (logits[0].logsumexp(-1) * real).mean()

        each = torch.vmap(func.grad(loss), (None, 0, 0))
        found.append(each(dict(model.named_parameters()), *batch.values()))
    assert_close(found[1], found[0])


@pytest.mark.slow
def test_graph_breaks_after_the_mask_is_made():
    """The cache's writes break the graph, so masks and rings pass from one graph to the next."""
    eager, ours = language_models("gemma2")
    batch = padded_batch("left")
    ours.forward = torch.compile(ours.forward, backend="eager")
    logits = generated_logits(ours, batch, cache=InPlaceCache(ours.config))
    assert_close(logits, generated_logits(eager, batch))
