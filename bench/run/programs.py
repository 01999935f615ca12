"""Stock programs, which know nothing of bandattn. The argument names one. It runs once for each
line of the input, and answers with its time and some numbers of its result."""

import json
import sys
import time
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from torch import nn

Work = Callable[[], Any]
SMOL_LM = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORDS = " ".join(topics.values()).split()


def texts(count: int, words: int) -> list[str]:
    return [" ".join(WORDS[n * words : (n + 1) * words]) for n in range(count)]


def embed(count: int, words: int) -> Work:
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = import_module("sentence_transformers").SentenceTransformer(name, device="cpu")
    return partial(model.encode, texts(count, words))


def embed_with_onnx() -> Work:
    name = "Xenova/all-MiniLM-L6-v2"
    path = import_module("huggingface_hub").hf_hub_download(name, "onnx/model.onnx")
    session = import_module("onnxruntime").InferenceSession(
        path, providers=["CPUExecutionProvider"]
    )
    tokenize = transformers.AutoTokenizer.from_pretrained(name)
    feeds = dict(tokenize(texts(8, 200), padding=True, truncation=True, return_tensors="np"))
    return lambda: session.run(None, feeds)[0]


def classify() -> Work:
    model = import_module("timm").create_model("vit_small_patch16_224").eval()
    return partial(torch.no_grad()(model), torch.randn(1, 3, 224, 224))


def transcribe() -> Work:
    pipeline = transformers.pipeline("automatic-speech-recognition", "openai/whisper-tiny")
    sound = torch.arange(160_000).square().mul(1e-6).sin().numpy() / 4
    options = {"max_new_tokens": 8, "language": "en", "num_beams": 1}
    return lambda: list(pipeline(sound, generate_kwargs=options)["text"].encode())  # type: ignore[call-overload]


def smol_lm(tokens: int, dtype: torch.dtype = torch.float32) -> tuple[Any, Any]:
    tokenize = transformers.AutoTokenizer.from_pretrained(SMOL_LM)
    prompt = tokenize(texts(1, tokens), return_tensors="pt").input_ids[:, :tokens]
    return transformers.AutoModelForCausalLM.from_pretrained(SMOL_LM, dtype=dtype), prompt


def prefill(tokens: int) -> Work:
    model, prompt = smol_lm(tokens)
    return torch.no_grad()(lambda: model(prompt, logits_to_keep=1).logits)


def decode(tokens: int) -> Work:
    model, prompt = smol_lm(tokens)
    cache = torch.no_grad()(model)(prompt, logits_to_keep=1).cache

    def step() -> Any:
        logits = model(prompt[:, :1], cache=cache).logits
        cache.crop(-1)
        return logits

    return torch.no_grad()(step)


def chat() -> Work:
    model, _ = smol_lm(1, torch.bfloat16)
    tokenize: Any = transformers.AutoTokenizer.from_pretrained(SMOL_LM)
    question = [{"role": "user", "content": "What is the capital of France?"}]
    inputs = tokenize.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")
    return partial(model.generate, **inputs, max_new_tokens=6, do_sample=False)


def lora_step() -> Work:
    peft, (model, prompt) = import_module("peft"), smol_lm(512)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj", "v_proj"])).train()
    first = next(x for name, x in model.named_parameters() if "lora_B" in name)

    def step() -> Any:
        model.zero_grad()
        model(prompt, labels=prompt).loss.backward()
        return first.grad

    return step


def denoise() -> Work:
    """The first two levels of Stable Diffusion 1.5's UNet, with random weights."""
    unet = import_module("diffusers").UNet2DConditionModel(
        block_out_channels=(320, 640),
        layers_per_block=1,
        down_block_types=("CrossAttnDownBlock2D",) * 2,
        up_block_types=("CrossAttnUpBlock2D",) * 2,
        cross_attention_dim=768,
    )
    latents, prompt = torch.randn(1, 4, 64, 64), torch.randn(1, 77, 768)
    return torch.no_grad()(lambda: unet.eval()(latents, 500, prompt).sample)


def encode(lengths: list[int] | None) -> Work:
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(384, 6, 1536, batch_first=True), 2)
    padding = None if lengths is None else torch.arange(512) >= torch.tensor(lengths)[:, None]
    x = torch.randn(4, 512, 384)
    return partial(torch.no_grad()(model.eval()), x, src_key_padding_mask=padding)


PROGRAMS: dict[str, Callable[[], Work]] = {
    "all-MiniLM-L6-v2, one query": partial(embed, 1, 6),
    "all-MiniLM-L6-v2, 32 short texts": partial(embed, 32, 10),
    "all-MiniLM-L6-v2, 8 passages": partial(embed, 8, 200),
    "all-MiniLM-L6-v2 in ONNX Runtime, 8 passages": embed_with_onnx,
    "timm's ViT-S, one image": classify,
    "whisper-tiny's pipeline": transcribe,
    "SmolLM2, a prompt of 128 tokens": partial(prefill, 128),
    "SmolLM2, decode at 128 tokens": partial(decode, 128),
    "SmolLM2, a prompt of 4,096 tokens": partial(prefill, 4096),
    "SmolLM2, decode at 4,096 tokens": partial(decode, 4096),
    "SmolLM2, a short chat in bf16": chat,
    "SmolLM2, a LoRA step on 512 tokens": lora_step,
    "a diffusers UNet at 64 x 64": denoise,
    "nn.TransformerEncoder, 4 x 512 tokens": partial(encode, None),
    "nn.TransformerEncoder, two thirds padding": partial(encode, [512, 57, 57, 57]),
}

if __name__ == "__main__":
    torch.manual_seed(0)
    work = PROGRAMS[sys.argv[1]]()
    for _ in sys.stdin:
        start = time.perf_counter()
        result = work()
        seconds = time.perf_counter() - start
        numbers = torch.as_tensor(result).flatten()[:256].tolist()
        print(json.dumps([seconds, numbers]), flush=True)
