"""A varied part of `make zoo`."""

import pytest

from zoo.verdicts import AGREES, NEVER_CALLS, examine

CALL_US = [
    # Decoders: windows, chunks, sinks, softcap, latents, selected keys, hybrids and loops.
    *("gpt2", "gpt_neox", "falcon", "gpt_oss", "granite_swa", "gemma2", "llama4_text"),
    *("deepseek_v3", "deepseek_v32", "deepseek_v4", "minimax_m3_vl_text", "inkling2_text"),
    *("bamba", "qwen3_next", "doge"),
    # Encoders and encoder-decoders.
    *("bert", "modernbert", "bart", "t5", "t5gemma2", "encoder-decoder"),
    # Vision and audio.
    *(
        "vit",
        "swin",
        "siglip2_vision_model",
        "phi4_multimodal_vision",
        "wav2vec2",
        "whisper",
        "audio-spectrogram-transformer",
    ),
    # Several modalities.
    *("llava", "gemma3", "paligemma", "qwen2_vl", "git", "blip_2_qformer", "bridgetower"),
]
ATTEND_BY_THEMSELVES = ["bloom", "gpt_neo", "led", "data2vec-vision", "gemma4_audio", "mamba"]


@pytest.mark.parametrize("name", CALL_US + ATTEND_BY_THEMSELVES)
def test_against_eager_attention(name):
    verdict, detail = examine(name)
    assert verdict == (AGREES if name in CALL_US else NEVER_CALLS), detail
