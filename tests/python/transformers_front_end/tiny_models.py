"""Small random-weight language models, each with eager attention and with ours."""

import copy

import torch
import transformers

from bandattn.compat.transformers import register

register()

WINDOW = 8
SLIDING = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
FAMILIES = {
    "gpt_oss": {**SLIDING, "num_local_experts": 2, "num_experts_per_tok": 1},
    "gemma2": {**SLIDING, "attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 4},
    "gemma3_text": SLIDING,
    "mistral": {"sliding_window": WINDOW},
    "llama": {},
    "qwen3": {**SLIDING, "use_sliding_window": True},
    "llama4_text": {
        "attention_chunk_size": WINDOW,
        "no_rope_layers": [1, 0],
        "num_local_experts": 2,
        "intermediate_size_mlp": 32,
    },
}


def pair_of(config, auto=transformers.AutoModelForCausalLM):
    eager = auto.from_config(copy.deepcopy(config), attn_implementation="eager").eval()
    ours = auto.from_config(copy.deepcopy(config), attn_implementation="bandattn").eval()
    for name, parameter in eager.named_parameters():
        if name.endswith("sinks"):  # heavy enough to show
            torch.nn.init.normal_(parameter, 2)
    ours.load_state_dict(eager.state_dict())
    return eager, ours


SIZES = {
    "vocab_size": 99,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}


def language_models(family, **more):
    fields = SIZES | FAMILIES.get(family, {}) | more
    return pair_of(transformers.AutoConfig.for_model(family, **fields))


def padded_batch(padding, length=13):
    real = torch.ones(3, length, dtype=torch.long)
    if padding in ("left", "holes"):
        real[0, :3] = real[1, :10] = 0
    if padding in ("right", "holes"):
        real[0, -2:] = real[2, 5:] = 0
    return {"input_ids": torch.randint(2, 99, real.shape), "attention_mask": real}


def generated_logits(model, batch, **options):
    result = model.generate(
        **batch,
        max_new_tokens=2 * WINDOW,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
        **options,
    )
    return torch.stack(result.logits)


def assert_close(ours, eager):
    torch.testing.assert_close(ours, eager, atol=5e-5, rtol=1e-4)
