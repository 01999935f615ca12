"""whisper.cpp on whisper-tiny, and a sentence from a speech synthesiser."""

import json
import re
import struct
import subprocess
from pathlib import Path

import numpy as np

from ..llama.programs import MODEL as LANGUAGE_MODEL
from .ways import HOSTS, THREADS, Way, installed, output_of

PROGRAM = HOSTS / "whisper.cpp-1.8.3/bin/whisper-cli"
MODEL = LANGUAGE_MODEL.with_name("whisper-tiny.bin")
SPEECH = MODEL.with_name("speech.wav")
SENTENCE = "The children walked to the river in the morning, and came home late at night."

# The fields of the file's header, and its names for transformers' tensors.
_SIZES = (
    "vocab_size max_source_positions d_model encoder_attention_heads encoder_layers "
    "max_target_positions d_model decoder_attention_heads decoder_layers num_mel_bins"
)
_RENAMED = {
    r"^model\.": "",
    r"\.layers\.": ".blocks.",
    r"self_attn_layer_norm": "attn_ln",
    r"encoder_attn_layer_norm": "cross_attn_ln",
    r"final_layer_norm": "mlp_ln",
    r"encoder\.layer_norm": "encoder.ln_post",
    r"decoder\.layer_norm": "decoder.ln",
    r"self_attn": "attn",
    r"encoder_attn": "cross_attn",
    r"q_proj": "query",
    r"k_proj": "key",
    r"v_proj": "value",
    r"out_proj": "out",
    r"fc1": "mlp.0",
    r"fc2": "mlp.2",
    r"embed_positions\.weight": "positional_embedding",
    r"embed_tokens": "token_embedding",
}


def _record(name: str, array: np.ndarray) -> bytes:
    for pattern, replacement in _RENAMED.items():
        name = re.sub(pattern, replacement, name)
    in_f16 = array.ndim > 1 and "positional" not in name
    if re.search(r"conv\d\.bias", name):
        array = array[:, None]
    header = struct.pack(f"{3 + array.ndim}i", array.ndim, len(name), in_f16, *array.shape[::-1])
    return header + name.encode() + array.astype("f2" if in_f16 else "f4").tobytes()


def write_files() -> None:
    subprocess.run(["flite", "-voice", "slt", "-t", SENTENCE, "-o", SPEECH], check=True)
    if MODEL.exists():
        return
    from huggingface_hub import snapshot_download
    from safetensors.numpy import load_file
    from transformers import WhisperFeatureExtractor
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    folder = Path(
        snapshot_download("openai/whisper-tiny", allow_patterns=["*.json", "*.safetensors"])
    )
    config, words = (json.loads((folder / f"{n}.json").read_bytes()) for n in ("config", "vocab"))
    filters = WhisperFeatureExtractor.from_pretrained(folder).mel_filters.T.astype("f4")
    byte_of = {letter: byte for byte, letter in bytes_to_unicode().items()}
    tokens = [bytes(map(byte_of.__getitem__, word)) for word in sorted(words, key=words.get)]
    parts = [
        struct.pack("12i", 0x67676D6C, *(config[name] for name in _SIZES.split()), True),  # f16
        struct.pack("2i", *filters.shape) + filters.tobytes(),
        struct.pack("i", len(tokens)),
        *(struct.pack("i", len(token)) + token for token in tokens),
        *(_record(*item) for item in load_file(folder / "model.safetensors").items()),
    ]
    partial = MODEL.with_suffix(".tmp")
    partial.write_bytes(b"".join(parts))
    partial.rename(MODEL)


def transcribe(way: Way) -> tuple[str, float]:
    """The text, and the encoder's milliseconds."""
    with installed(PROGRAM, way) as command:
        options = ["-m", MODEL, "-f", SPEECH, "-t", THREADS, "--no-timestamps", "-bs", 1]
        result = output_of([*command, *options], way)
    (milliseconds,) = re.findall(r"encode time = +([\d.]+) ms", result.stderr)
    return result.stdout.strip(), float(milliseconds)
