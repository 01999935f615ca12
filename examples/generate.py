"""Generates text with a Hugging Face model whose attention runs on bandattn."""

import argparse
import sys
import time
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import bandattn
from bandattn.compat.transformers import InPlaceCache, register


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "prompt", nargs="?", default="Explain in a few sentences why the sky is blue."
    )
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="name or folder"
    )
    parser.add_argument("--tokens", type=int, default=64, help="how many to generate, at most")
    parser.add_argument("--check", action="store_true", help="compare with eager attention")
    options = parser.parse_args()

    register()
    try:
        tokenizer: Any = AutoTokenizer.from_pretrained(options.model)
        model: Any = AutoModelForCausalLM.from_pretrained(
            options.model, attn_implementation="bandattn", dtype=torch.float32
        )
    except OSError as error:
        sys.exit(f"cannot load {options.model}: {error}")
    text = options.prompt
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": text}]
        text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    inputs = tokenizer(text, return_tensors="pt", add_special_tokens=not tokenizer.chat_template)

    def generate(**cache: InPlaceCache) -> list[int]:
        tokens = model.generate(**inputs, **cache, max_new_tokens=options.tokens, do_sample=False)
        return list(tokens[0, inputs.input_ids.shape[1] :].tolist())

    start = time.perf_counter()
    tokens = generate(cache=InPlaceCache(model.config))
    rate = len(tokens) / (time.perf_counter() - start)
    print(tokenizer.decode(tokens, skip_special_tokens=True))
    print(f"\n{len(tokens)} tokens at {rate:.1f} a second")
    print(f"{bandattn.call_count()} attention calls ran on the {bandattn.info().isa} kernels")

    if options.check:
        model.set_attn_implementation("eager")
        if generate() != tokens:
            sys.exit("The tokens differ from eager attention's.")
        print("The tokens equal eager attention's.")


if __name__ == "__main__":
    main()
