"""Generates 4 tokens from a model that is given by its path, and from one given by its config."""

import json
import sys

import onnxruntime_genai as og


def generate(model):
    generator = og.Generator(model, og.GeneratorParams(model))
    generator.append_tokens([3, 4, 5, 6, 7])
    for _ in range(4):
        generator.generate_next_token()
    return generator.get_logits().ravel().tolist()


config = og.Config(sys.argv[1])
config.clear_providers()
print(json.dumps({"path": generate(og.Model(sys.argv[1])), "config": generate(og.Model(config))}))
