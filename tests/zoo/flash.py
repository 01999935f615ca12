"""transformers' flash_attention_2 path on a CPU, with the float64 definition as its kernels."""

from contextlib import contextmanager
from unittest.mock import patch

from transformers import modeling_flash_attention_utils as utils

import bandattn


def _options(is_causal, softmax_scale, sliding_window, softcap, s_aux=None, **_):
    bound = None if sliding_window is None else sliding_window - 1
    return {
        **{"left": bound, "right": 0 if is_causal else bound, "align": "bottom_right"},
        **{"scale": softmax_scale, "softcap": softcap, "sinks": s_aux},
    }


def _kernel(q, k, v, **options):
    return bandattn.reference(q, k, v, **options).to(q.dtype)


@contextmanager
def flash_attention(model):
    """Switches the model for a while. It yields a list of the calls that were split into parts."""
    splits = []

    def packed_kernel(q, k, v, **options):
        if options["cu_seqlens_q"][-1] != len(q):
            raise LookupError("it has no result, since the positions are another sequence's")
        if len(options["cu_seqlens_q"]) > 2:
            splits.append(options["cu_seqlens_q"])
        return _kernel(q, k, v, **options)

    kernels = (_kernel, packed_kernel, None, utils._pad_input, utils._unpad_input), (_options, None)
    configs = [part.config for part in model.modules() if hasattr(part, "config")]
    before = [getattr(config, "_attn_implementation", None) for config in configs]
    try:
        for config in configs:
            config._attn_implementation_internal = "flash_attention_2"
        with patch.object(utils, "lazy_import_flash_attention", lambda *_, **__: kernels):
            yield splits
    finally:
        for config, name in zip(configs, before, strict=True):
            config._attn_implementation_internal = name
