"""A varied part of `make zoo`."""

import pytest

from zoo.scenarios import SCENARIOS
from zoo.verdicts import AGREES, DIFFERS, EAGER_DIFFERS, NEVER_CALLS, examine

CALL_US = [
    # Decoders: windows, chunks, sinks, softcap, latents, selected keys, hybrids and loops.
    *("gpt2", "gpt_neox", "falcon", "gpt_oss", "granite_swa", "gemma2", "llama4_text"),
    *("deepseek_v3", "deepseek_v32", "deepseek_v4", "minimax_m3_vl_text", "inkling2_text"),
    *("bamba", "qwen3_next", "kimi_linear", "doge"),
    # Encoders and encoder-decoders.
    *("bert", "modernbert", "bart", "t5", "t5gemma2", "encoder-decoder"),
    # Vision and audio.
    *(
        "vit",
        "swin",
        "siglip2_vision_model",
        "wav2vec2",
        "whisper",
        "moonshine",
        "audio-spectrogram-transformer",
    ),
    # Several modalities.
    *("llava", "gemma3", "paligemma", "qwen2_vl", "git", "blip_2_qformer", "bridgetower"),
]
ATTEND_BY_THEMSELVES = ["bloom", "gpt_neo", "led", "data2vec-vision", "gemma4_audio", "mamba"]


PATHS_DISAGREE = ["nemotron_asr_streaming_encoder", "phi4_multimodal_vision"]
# The front end's own tests have these for the models that matter.
COSTLY = "one row", "restarts without a mask", "in-place cache", "generate_batch"


@pytest.mark.parametrize("name", CALL_US + ATTEND_BY_THEMSELVES + PATHS_DISAGREE)
def test_against_the_default_attention(name):
    verdict, detail = examine(name, [x for x in SCENARIOS if x not in COSTLY])
    wanted = AGREES if name in CALL_US else EAGER_DIFFERS if name in PATHS_DISAGREE else NEVER_CALLS
    assert verdict == wanted, detail


@pytest.mark.parametrize(
    ("scenario", "target", "fault"),
    [
        ("generate_batch", "_pages.append", lambda k_cache, *_, **__: k_cache.zero_()),
        ("restarts without a mask", "_visibility.within_documents", lambda options, *_: options),
        ("restarts in one row", "_visibility._flash_reads_positions", lambda *_: False),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_it_finds_a_planted_fault(scenario, target, fault, monkeypatch):
    assert examine("llama", [scenario]) == (AGREES, f"input_ids: {scenario}")
    monkeypatch.setattr(f"bandattn.compat.transformers.{target}", fault)
    assert examine("llama", [scenario])[0] == DIFFERS
