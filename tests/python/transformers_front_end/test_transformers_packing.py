"""`position_ids` separate documents where transformers' mask or flash_attention_2 would."""

import warnings

import pytest
import torch
import transformers

from bandattn.compat.transformers import PackingWarning, _packing
from tiny_models import assert_close, language_models

PACKED = torch.tensor([[0, 1, 2, 0, 1, 2, 3]])


@pytest.fixture(autouse=True)
def _warnings_are_errors(monkeypatch):
    monkeypatch.setattr(_packing, "_has_warned", False)
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("error", PackingWarning)
        yield


def apart(model, tokens):
    return torch.cat([model(part).logits for part in tokens.split([3, 4], 1)], 1)


@pytest.mark.parametrize("family", ["qwen2", "gpt_oss", "llama4_text"])
@pytest.mark.parametrize(
    "positions", [[0, 0, 1, 2], [0, 0, 0, 0], [5, 5, 9, 9], [0, 2, 3, 7]], ids=str
)
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("use_cache", [False, True])
def test_positions_that_never_decrease_give_eagers_result(family, positions, masked, use_cache):
    tokens = torch.randint(2, 99, (1, 4))
    inputs = {"position_ids": torch.tensor([positions]), "use_cache": use_cache}
    inputs["attention_mask"] = torch.ones_like(tokens) if masked else None
    eager, ours = (model(tokens, **inputs).logits for model in language_models(family))
    assert_close(ours, eager)


@pytest.mark.parametrize("family", ["llama", "bert", "gpt_oss"])
@pytest.mark.parametrize("real", [[[1] * 7] * 2, [[1] * 6 + [0]], [[0] + [1] * 6]], ids=str)
def test_rows_that_no_implementation_splits(family, real):
    """flash_attention_2 splits neither a batch of rows, nor a row with padding."""
    real = torch.tensor(real)
    tokens, positions = torch.randint(2, 99, real.shape), PACKED.expand(len(real), -1)
    eager, ours = (
        model(tokens, attention_mask=real, position_ids=positions).logits[real.bool()]
        for model in language_models(family)
    )
    assert_close(ours, eager)


def test_a_compiled_graph_splits_only_the_unpadded_row():
    eager, ours = language_models("llama")
    tokens, real = torch.randint(2, 99, (1, 7)), torch.tensor([[1] * 6 + [0]])
    torch.compiler.reset()
    run = torch.compile(ours, fullgraph=True, backend="eager")
    whole = eager(tokens, real, position_ids=PACKED).logits
    assert_close(run(tokens, real, position_ids=PACKED).logits, whole)
    assert_close(run(tokens, real**0, position_ids=PACKED).logits, apart(eager, tokens))


def test_a_batch_that_transformers_mask_splits_stays_split():
    eager, ours = language_models("llama")
    tokens = torch.randint(2, 99, (2, 7))
    assert_close(ours(tokens, position_ids=PACKED, use_cache=False).logits, apart(eager, tokens))


def test_a_model_without_flash_attention_has_only_one_answer():
    tokens = torch.randint(2, 99, (1, 7))
    eager, ours = (x(tokens, position_ids=PACKED).logits for x in language_models("llama4_text"))
    assert_close(ours, eager)


def test_documents_that_eager_would_not_separate_warn_once():
    eager, ours = language_models("qwen2")
    tokens = torch.randint(2, 99, (1, 7))
    ours(tokens, position_ids=PACKED, use_cache=False)  # eager attention splits this one too
    with pytest.warns(PackingWarning, match="cu_seq_lens_q and cu_seq_lens_k") as caught:
        assert_close(ours(tokens, position_ids=PACKED).logits, apart(eager, tokens))
    assert len(caught) == 1
    ours(tokens, position_ids=PACKED)


def lengths(*starts, cached=0):
    starts = torch.tensor(starts)
    return {"cu_seq_lens_q": starts, "cu_seq_lens_k": starts + cached * starts.sign()}


def test_cu_seqlens_choose_between_documents_and_whole_rows():
    eager, ours = language_models("qwen2")
    tokens = torch.randint(2, 99, (1, 7))
    assert_close(ours(tokens, position_ids=PACKED, **lengths(0, 3, 7)).logits, apart(eager, tokens))
    whole = eager(tokens, position_ids=PACKED).logits
    assert_close(ours(tokens, position_ids=PACKED, **lengths(0, 7)).logits, whole)


def test_a_wrapped_mask_function(monkeypatch):
    functions = transformers.AttentionMaskInterface._global_mapping
    ours_alone = functions["bandattn"]
    monkeypatch.setitem(functions, "bandattn", lambda **request: ours_alone(**request))
    eager, ours = language_models("llama")
    tokens = torch.randint(2, 99, (1, 7))
    with pytest.warns(PackingWarning):
        assert_close(ours(tokens, position_ids=PACKED).logits, apart(eager, tokens))


def test_a_restart_after_cached_tokens_is_one_sequence():
    eager, ours = language_models("llama")
    first, tokens = torch.randint(2, 99, (1, 2)), torch.randint(2, 99, (1, 7))
    wanted = eager(tokens, position_ids=PACKED, cache=eager(first).cache).logits
    assert_close(ours(tokens, position_ids=PACKED, cache=ours(first).cache).logits, wanted)
    said = lengths(0, 7, cached=2)
    assert_close(ours(tokens, position_ids=PACKED, cache=ours(first).cache, **said).logits, wanted)


def test_an_unknown_mask_function_keeps_eagers_documents(monkeypatch):
    functions = transformers.AttentionMaskInterface._global_mapping
    ours_alone = functions["bandattn"]

    def opaque(mask_function, **request):
        return ours_alone(mask_function=lambda *indices: mask_function(*indices), **request)

    monkeypatch.setitem(functions, "bandattn", opaque)
    eager, ours = language_models("llama")
    tokens = torch.randint(2, 99, (1, 7))
    assert_close(ours(tokens, position_ids=PACKED, use_cache=False).logits, apart(eager, tokens))
    with pytest.warns(PackingWarning):  # with a cache, the mask has none
        assert_close(ours(tokens, position_ids=PACKED).logits, apart(eager, tokens))


def test_a_decoders_documents_do_not_cut_the_keys_of_cross_attention():
    config = transformers.BartConfig(attn_implementation="bandattn")
    q, (k, v), layer = torch.randn(1, 2, 7, 8), torch.randn(2, 1, 2, 9, 8), torch.nn.Module()
    real = torch.arange(9)[None] < 8
    mask = transformers.masking_utils.create_bidirectional_mask(config, q[:, 0], real, k[:, 0])
    attend = transformers.AttentionInterface()["bandattn"]
    assert_close(attend(layer, q, k, v, mask, position_ids=PACKED), attend(layer, q, k, v, mask))
    with pytest.raises(ValueError, match="must cover the tokens"):
        attend(layer, q, k, v, mask, **lengths(0, 3, 7))
