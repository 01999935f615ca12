"""Runs a model once in each of 8 sessions. One of them saves it, and one has a policy."""

import json
import sys
import warnings
from pathlib import Path

import numpy as np
import onnxruntime

CPU = "CPUExecutionProvider"
model = Path(sys.argv[1])
feeds = {"x": np.random.default_rng(0).standard_normal((1, 2, 20, 8), np.float32)}
results = {}


def run(name, *arguments, **options):
    session = onnxruntime.InferenceSession(model, *arguments, **options)
    results[name] = session.run(None, feeds)[0].tolist()
    results[f"{name} has"] = str((session.get_providers(), session.get_provider_options()))


shared, choosing = onnxruntime.SessionOptions(), onnxruntime.SessionOptions()
choosing.set_provider_selection_policy(onnxruntime.OrtExecutionProviderDevicePolicy.PREFER_CPU)
run("policy", choosing)
run("plain")
run("named", providers=[CPU])
run("missing GPU", providers=[("CUDAExecutionProvider", {"device_id": 0}), CPU])
run("with settings", shared, [CPU], [{}])
run("options again", shared)
run("all", providers=onnxruntime.get_available_providers()[-1:])
shared.optimized_model_filepath = str(model.with_name("saved.onnx"))
warnings.simplefilter("error")
run("saving", shared, [CPU])
results["available"] = str(onnxruntime.get_available_providers())
try:
    onnxruntime.InferenceSession(b"not a model")
except Exception as error:
    results["error"] = repr(error)
print(json.dumps(results))
