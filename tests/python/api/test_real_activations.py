"""The int16 kernels on the queries, keys and values of pretrained models."""

from pydoc_data.topics import topics

import pytest
import torch
import transformers

import bandattn


def captured(name, monkeypatch):
    """Each layer's q, k and v in f16 with their tokens first, and whether it is causal."""
    try:
        model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32)
        tokens = transformers.AutoTokenizer.from_pretrained(name)(topics["types"][:2000]).input_ids
    except OSError as error:
        pytest.skip(f"{name} cannot be had: {error}")
    attend, layers = torch.nn.functional.scaled_dot_product_attention, []

    def record(*qkv, **options):
        layers.append(([x.transpose(1, 2).half() for x in qkv], options["is_causal"]))
        return attend(*qkv, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", record)
    model(torch.tensor([tokens[:256]]))
    return layers


@pytest.mark.skipif(
    not bandattn.info().kernels["f16"].endswith(("int16", "vnni")), reason="no int16 kernel here"
)
@pytest.mark.parametrize(
    "name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "sentence-transformers/all-MiniLM-L6-v2"]
)
@torch.no_grad()
def test_each_channel_is_about_as_exact_as_in_a_flash_kernel_in_f16(name, monkeypatch):
    ratios = []
    for (q, k, v), causal in captured(name, monkeypatch):
        weights = torch.as_tensor(bandattn.weights(q, k, causal=causal)).double()
        values = v.double().transpose(1, 2).repeat_interleave(q.shape[2] // v.shape[2], 1)
        exact, peak = weights @ values, weights.amax(-1, keepdim=True)
        flash = ((weights / peak).half().double() * peak @ values).half()
        ours = bandattn.attention(q, k, v, causal=causal)
        assert not torch.equal(ours, bandattn.attention(q, k, v, causal=causal, compute="f32"))
        errors = [(x - exact).norm(dim=2) for x in (ours.transpose(1, 2), flash)]
        ratios.append((errors[0] / errors[1]).flatten())
    ratios = torch.cat(ratios)
    assert ratios.median() < 1.5
    assert ratios.quantile(0.99) < 3
    assert ratios.max() < 8
