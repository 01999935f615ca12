"""For each private name of transformers that is given, prints what works once it has moved.

Each name gets a fork of this process, which has not imported bandattn's front end.
"""

import gc
import json
import multiprocessing
import sys
import warnings
from pkgutil import resolve_name

import torch
import transformers

import bandattn

CONFIG = {"vocab_size": 99, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
CONFIG |= {"num_attention_heads": 2, "initializer_range": 0.5, "eos_token_id": None}
PROMPTS = torch.tensor([[0, 0, 5, 6, 7], [8, 9, 10, 11, 12]])
OPTIONS = {"max_new_tokens": 3, "do_sample": False, "pad_token_id": 0}


def load(attention):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**CONFIG)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)


def generate(model, **cache):
    return model.generate(PROMPTS, attention_mask=PROMPTS > 0, **OPTIONS, **cache)[:, 5:].tolist()


def generate_batch(model):
    results = model.generate_batch(
        [row[row > 0].tolist() for row in PROMPTS],
        transformers.GenerationConfig(**OPTIONS, eos_token_id=-1),
        transformers.ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=16),
        warmup=False,
    )
    return [result.generated_tokens for result in results.values()]


def register_without(name):
    """transformers gets the name back afterwards, as its own code would follow a real move."""
    module, _, path = name.partition(":")
    parent, _, attribute = path.rpartition(".")
    owner = resolve_name(f"{module}:{parent}")
    original = vars(owner)[attribute]
    delattr(owner, attribute)
    if hasattr(owner, attribute):  # inherited, so let its parameters change instead
        setattr(owner, attribute, lambda other: None)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RuntimeWarning)
        from bandattn.compat import transformers as front_end

        front_end.register()
    setattr(owner, attribute, original)
    return front_end, [str(warning.message) for warning in caught]


def outcome(use):
    before = bandattn.call_count()
    try:
        return "works" if use() == WANTED and bandattn.call_count() > before else "wrong"
    except (ImportError, ValueError) as error:
        return str(error)


def examine(name):
    front_end, warned = register_without(name)
    model = load("bandattn")
    return {
        "warnings": warned,
        "attention": outcome(lambda: generate(model)),
        "cache": outcome(lambda: generate(model, cache=front_end.InPlaceCache(model.config))),
        "batching": outcome(lambda: generate_batch(model)),
    }


if __name__ == "__main__":
    torch.set_num_threads(1)
    WANTED = generate(load("eager"))
    assert generate_batch(load("sdpa")) == WANTED
    gc.freeze()  # or each fork would copy every object when it collects
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        print(json.dumps(dict(zip(sys.argv[1:], pool.map(examine, sys.argv[1:], 1), strict=True))))
