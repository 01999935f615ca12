"""The calls that a model is put through. Each gives its named results."""

import inspect
from functools import partial

import torch
from torch.nn.functional import pad
from transformers import ContinuousBatchingConfig, DynamicCache, GenerationConfig

from bandattn.compat.transformers import InPlaceCache

from .inputs import BATCH

STEPS = 5
PROMPTS = 3, 9, 30
WITH_PADDING = " with its padding"


def _tensors(name, value):
    if isinstance(value, torch.Tensor):
        yield name, value
    elif isinstance(value, (dict, list, tuple)):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _tensors(f"{name}.{key}".lstrip("."), item)


def _results(output, real=None):
    """Eager attention and SDPA differ on padding tokens, so each result also comes without them."""
    found = dict(_tensors("", output))
    for name, x in list(found.items()) if real is not None else ():
        found[name + WITH_PADDING] = x
        if "attentions" in name and x.ndim == 4 and x.shape[::2] == real.shape:
            found[name] = x.transpose(1, 2)[real.bool()]
        elif x.ndim > 2 and len(x) == len(real) and x.shape[1] - real.shape[1] in (0, 1):
            # Some encoders append a class token.
            found[name] = x[pad(real, (0, x.shape[1] - real.shape[1]), value=1).bool()]
        elif "router" in name and x.shape[:1] == (real.numel(),):
            found[name] = x[real.flatten().bool()]
    return found


def _masks(model, inputs, padding):
    """Masks for the sequence that the model takes one for."""
    names = inspect.signature(model.forward).parameters
    name = next((name for name in ("attention_mask", "input_features_mask") if name in names), None)
    order = ("input_ids", "input_values", "input_features", "inputs_embeds", "hidden_states")
    sequence = next(inputs[name] for name in (*order, "query_embeds") if name in inputs)
    real = torch.ones(sequence.shape[:2], dtype=torch.long)
    cut = max(real.shape[1] // 4, 3)
    if padding == "right":
        real[0, -cut:] = 0
    elif padding == "left":
        real[0, : cut if "input_ids" not in inputs else 3] = 0
    return {name: real.bool() if "input_features" in inputs else real}, real


def _forward(model, inputs, padding=None, **options):
    masks, real = _masks(model, inputs, padding) if padding else ({}, None)
    results = _results(model(**inputs, **masks, **options), real)
    asked = options.get("output_attentions")
    return {name: x for name, x in results.items() if asked or "attentions" not in name}


def _as_a_trainer_does(model, inputs):
    """With a loss, and with cumulative lengths that leave each row whole."""
    ids = inputs["input_ids"]
    if not model.can_generate() or model.config.is_encoder_decoder:
        raise LookupError("only decoders are trained on packed text")
    starts = torch.arange(len(ids) + 1, dtype=torch.int32) * ids.shape[1]
    lengths = dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), starts)
    lengths |= dict.fromkeys(("max_length_q", "max_length_k"), ids.shape[1])
    return _forward(model, inputs, labels=ids, num_items_in_batch=torch.tensor(9), **lengths)


def _one_row(inputs):
    if any(len(x) != BATCH for x in inputs.values()):
        raise LookupError("its inputs are not in rows")
    return {name: x[:1] for name, x in inputs.items()}


def _restarting(model, inputs, rows=BATCH, **options):
    """Two documents in each row, by their positions."""
    inputs = inputs if rows == BATCH else _one_row(inputs)
    length = inputs["input_ids"].shape[1]
    positions = torch.cat([torch.arange(3), torch.arange(length - 3)]).repeat(rows, 1)
    return _forward(model, inputs, position_ids=positions, **options)


def _generate_batch(model, inputs):
    """Long prompts are cut into chunks, which are mixed with the decode steps of short ones."""
    if "input_ids" not in inputs or model.config.is_encoder_decoder:
        raise LookupError("only decoders take continuous batches")
    prompts = [torch.randint(5, 25, (length,)).tolist() for length in PROMPTS]
    results = model.generate_batch(
        prompts,
        generation_config=GenerationConfig(max_new_tokens=STEPS, do_sample=False, eos_token_id=-1),
        continuous_batching_config=ContinuousBatchingConfig(
            page_size=4, num_blocks=64, max_batch_tokens=16, return_logprobs=True
        ),
        warmup=False,
    ).values()
    errors = [result.error for result in results if result.error is not None]
    if errors or len(results) != len(prompts):  # it raises none itself
        raise RuntimeError(errors[0] if errors else "some requests have no result")
    return {
        "tokens": torch.tensor([result.generated_tokens for result in results]),
        "logprobs": torch.tensor([result.logprobs for result in results]),
    }


def _generate_in_place(model, inputs):
    """Only bandattn gets our cache, and only in place of a plain dynamic one."""
    if model.config.is_encoder_decoder:
        raise LookupError("it has a pair of caches")
    if model.config._attn_implementation == "bandattn":
        return _generate(model, inputs, cache=InPlaceCache(model.config, capacity=4, spare=2))
    return _generate(model, inputs, cache=DynamicCache(config=model.config))


def _generate(model, inputs, **options):
    inputs = {name: x for name, x in inputs.items() if name != "decoder_input_ids"}
    if "input_ids" in inputs:
        inputs |= _masks(model, inputs, "left")[0]
    if model.config.is_encoder_decoder:
        options["decoder_start_token_id"] = 3
    output = model.generate(
        **inputs,
        **options,
        min_new_tokens=STEPS,
        max_new_tokens=STEPS,
        do_sample=False,
        use_cache=True,
        output_logits=True,
        return_dict_in_generate=True,
    )
    if not output.logits:
        raise LookupError("it returns no logits, and sampled tokens change with any rounding")
    return _results({"logits": output.logits})


SCENARIOS = {
    "no mask": _forward,
    "mask": partial(_forward, padding="none"),
    "right padding": partial(_forward, padding="right"),
    "left padding": partial(_forward, padding="left"),
    "one row": lambda model, inputs: _forward(model, _one_row(inputs)),
    "restarts": partial(_restarting, padding="none"),
    "restarts without a mask": partial(_restarting, use_cache=False),
    "restarts in one row": partial(_restarting, rows=1, padding="none"),
    "weights": partial(_forward, output_attentions=True),
    "padded weights": partial(_forward, padding="right", output_attentions=True),
    "loss": _as_a_trainer_does,
    "cache": _generate,
    "static cache": partial(_generate, cache_implementation="static"),
    "in-place cache": _generate_in_place,
    "generate_batch": _generate_batch,
}


@torch.no_grad()
def run(scenario, model, inputs):
    torch.manual_seed(2)  # some models add noise even in inference
    return SCENARIOS[scenario](model, {name: x.clone() for name, x in inputs.items()})
