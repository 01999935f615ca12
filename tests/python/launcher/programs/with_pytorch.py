"""Makes 12 attention calls that bandattn takes, and one in float64."""

import json
import multiprocessing

import torch
from torch.nn.functional import scaled_dot_product_attention as attend


def inputs(**options):
    torch.manual_seed(0)
    return [torch.randn(1, 2, 20, 8, **options) for _ in range(3)]


def forward(function=attend, **options):
    return function(*inputs(**options), is_causal=True).tolist()


def gradients(function=attend, **options):
    qkv = inputs(requires_grad=True)
    return torch.stack(torch.autograd.grad(function(*qkv, **options).square().sum(), qkv)).tolist()


def in_a_worker(method):
    with multiprocessing.get_context(method).Pool(1) as pool:  # it is ended by a signal
        return pool.apply(forward)


def libraries():
    from transformers import BertConfig, BertModel

    layer = torch.nn.TransformerEncoderLayer(16, 2, 16, batch_first=True).eval()
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 16}
    model = BertModel(BertConfig(vocab_size=9, num_hidden_layers=2, **sizes)).eval()
    with torch.no_grad():
        return layer(model(torch.randint(9, (1, 5))).last_hidden_state).tolist()


if __name__ == "__main__":
    results = {
        "eager": forward(),
        "float64": forward(dtype=torch.float64),
        "forked": in_a_worker("fork"),
        "spawned": in_a_worker("spawn"),
        "trained": gradients(),
        "dropout": gradients(dropout_p=0.5),
        "compiled": gradients(torch.compile(attend, backend="aot_eager", fullgraph=True)),
        "libraries": libraries(),
    }
    print(json.dumps(results))
