"""Pretrained models from the Hugging Face hub match eager attention. Offline, these are skipped."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from bandattn.compat.transformers import register

register()


def load(auto, name):
    try:
        return [
            auto.from_pretrained(name, attn_implementation=how) for how in ("eager", "bandattn")
        ]
    except OSError as error:
        pytest.skip(f"{name} cannot be had: {error}")


@pytest.mark.slow
def test_the_example_generates_eagers_tokens():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    load(transformers.AutoModelForCausalLM, name)
    script = Path(__file__).parents[3] / "examples" / "generate.py"
    result = subprocess.run([sys.executable, script, "--check"], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "The tokens equal eager attention's" in result.stdout


@pytest.mark.slow
def test_the_example_has_eagers_loss_curve():
    load(transformers.AutoModelForCausalLM, "HuggingFaceTB/SmolLM2-135M")
    script = Path(__file__).parents[3] / "examples" / "finetune.py"
    command = [sys.executable, script, "--check", "--steps=3", "--length=128"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "The losses match eager attention's" in result.stdout


@torch.no_grad()
def test_bert_on_a_padded_batch():
    name = "google-bert/bert-base-uncased"
    eager, ours = load(transformers.AutoModel, name)
    texts = [
        "Short.",
        "A sentence that runs on for a good deal longer than the first one does. " * 4,
    ]
    batch = transformers.AutoTokenizer.from_pretrained(name)(
        texts, padding=True, return_tensors="pt"
    )
    wanted = eager(**batch).last_hidden_state
    torch.testing.assert_close(ours(**batch).last_hidden_state, wanted, atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_whisper():
    name = "openai/whisper-tiny"
    eager, ours = load(transformers.WhisperForConditionalGeneration, name)
    time = np.arange(48000) / 16000
    sound = np.sin(2 * np.pi * (200 + 150 * time) * time) * np.sin(9 * time) ** 2
    extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
    features = extractor(sound, sampling_rate=16000, return_tensors="pt").input_features
    options = {"language": "en", "min_new_tokens": 12, "max_new_tokens": 12}
    tokens = eager.generate(features, **options)
    assert torch.equal(ours.generate(features, **options), tokens)
    wanted = eager(features, decoder_input_ids=tokens).logits
    torch.testing.assert_close(
        ours(features, decoder_input_ids=tokens).logits, wanted, atol=1e-3, rtol=1e-4
    )
