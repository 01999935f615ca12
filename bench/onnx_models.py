"""Whole models in stock ONNX Runtime and onnxruntime-genai, with the plug-in and without it."""

import json
import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnxruntime
import onnxruntime_genai
from huggingface_hub import hf_hub_download, snapshot_download
from onnxruntime.transformers.fusion_options import FusionOptions
from onnxruntime.transformers.optimizer import optimize_model

import bandattn
from bandattn.compat.onnxruntime import enable, enable_genai, library_path, nodes_taken

from .model import NAME as SMOL_LM
from .timing import Run, alternate, median_ratio, time_ratio, wait_until_idle

Rows = Iterator[tuple[str, float]]

MINI_LM, MINI_LM_LAYERS = "Xenova/all-MiniLM-L6-v2", 6
GENERATED = 32


def _encoder(path: str, batch: int, tokens: int, plug_in: bool) -> Run:
    options = enable() if plug_in else onnxruntime.SessionOptions()
    options.intra_op_num_threads = bandattn.info().num_threads
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(path, options)
    if len(nodes_taken(session)) != plug_in * MINI_LM_LAYERS:
        raise RuntimeError(f"the plug-in took {nodes_taken(session)} of {path}")
    ids = np.random.default_rng(0).integers(1000, 20000, (batch, tokens))
    feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}
    return partial(session.run, None, feeds)


def _mini_lm(folder: Path, rounds: int) -> Rows:
    published, optimised = hf_hub_download(MINI_LM, "onnx/model.onnx"), str(folder / "mini.onnx")
    fusion = FusionOptions("bert")
    fusion.use_multi_head_attention = True
    optimize_model(published, optimization_options=fusion).save_model_to_file(optimised)
    for name, path in {"as published": published, "optimised": optimised}.items():
        for batch, tokens in (1, 16), (8, 512):
            stock, ours = (_encoder(path, batch, tokens, plug_in) for plug_in in (False, True))
            yield f"MiniLM {name}, {batch} x {tokens} tokens", time_ratio(stock, ours, rounds)


def _decoder(folder: Path, plug_in: bool) -> Any:
    config = onnxruntime_genai.Config(str(folder))
    options = {"intra_op_num_threads": bandattn.info().num_threads, "log_severity_level": 3}
    config.overlay(json.dumps({"model": {"decoder": {"session_options": options}}}))
    return onnxruntime_genai.Model(enable_genai(config) if plug_in else config)


def _generator(model: Any, tokens: int) -> Any:
    params = onnxruntime_genai.GeneratorParams(model)
    params.set_search_options(min_length=tokens + GENERATED + 1, max_length=tokens + GENERATED + 1)
    return onnxruntime_genai.Generator(model, params)


def _read_prompt(model: Any, tokens: int, generators: list[Any]) -> float:
    generators[:] = [_generator(model, tokens)]
    wait_until_idle()
    start = time.perf_counter()
    generators[0].append_tokens(np.arange(1000, 1000 + tokens, dtype=np.int32))
    return time.perf_counter() - start


def _generate(generator: Any, tokens: int) -> float:
    wait_until_idle()
    generator.rewind_to(tokens - 1)
    generator.append_tokens(np.array([1000], np.int32))
    start = time.perf_counter()
    for _ in range(GENERATED):
        generator.generate_next_token()
    return time.perf_counter() - start


def _smol_lm(folder: Path, rounds: int) -> Rows:
    source = snapshot_download(SMOL_LM, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-p", "fp32", "-e", "cpu"]
    builder += ["-i", source, "-o", str(folder), "-c", str(folder / "cache")]
    subprocess.run([*builder, "--extra_options", "hf_token=false"], capture_output=True, check=True)
    models = {"stock": _decoder(folder, False), "ours": _decoder(folder, True)}
    for tokens, prompts in (16, rounds), (4096, rounds // 3):
        kept: dict[str, list[Any]] = {name: [] for name in models}
        times = alternate(
            {name: partial(_read_prompt, models[name], tokens, kept[name]) for name in models},
            max(prompts, 1),
        )
        yield f"SmolLM2, a prompt of {tokens:,} tokens", median_ratio(*times.values())
        times = alternate(
            {name: partial(_generate, kept[name][0], tokens) for name in kept}, rounds
        )
        yield f"SmolLM2, generation after {tokens:,} tokens", median_ratio(*times.values())


def speedups(rounds: int) -> Rows:
    try:
        library_path()
    except RuntimeError as error:
        print(f"skipped: {error}")
        return
    for name, rows in {MINI_LM: _mini_lm, SMOL_LM: _smol_lm}.items():
        with TemporaryDirectory() as folder:
            try:
                yield from rows(Path(folder), rounds)
            except OSError as error:
                print(f"skipped {name}: {error}")
