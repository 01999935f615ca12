"""The front ends keep the originals' names, order and defaults."""

import inspect

import pytest

from bandattn.compat import aiter, flash_attn, gpt_oss

TAIL = (
    "dropout_p=0.0 softmax_scale=None causal=False window_size=(-1,-1) softcap=0.0 "
    "alibi_slopes=None deterministic=False return_attn_probs=False"
)
VARLEN = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
FLASH_ATTN = {
    "flash_attn_func": f"q k v {TAIL}",
    "flash_attn_qkvpacked_func": f"qkv {TAIL}",
    "flash_attn_kvpacked_func": f"q kv {TAIL}",
    "flash_attn_varlen_func": f"q k v {VARLEN} {TAIL} block_table=None",
    "flash_attn_varlen_qkvpacked_func": f"qkv cu_seqlens max_seqlen {TAIL}",
    "flash_attn_varlen_kvpacked_func": f"q kv {VARLEN} {TAIL}",
    "flash_attn_with_kvcache": (
        "q k_cache v_cache k=None v=None rotary_cos=None rotary_sin=None cache_seqlens=None "
        "cache_batch_idx=None cache_leftpad=None block_table=None softmax_scale=None causal=False "
        "window_size=(-1,-1) softcap=0.0 rotary_interleaved=True alibi_slopes=None num_splits=0 "
        "return_softmax_lse=False"
    ),
}
AITER = {
    "flash_attn_func": (
        "q k v dropout_p=0.0 softmax_scale=None causal=False window_size=(-1,-1,0) bias=None "
        "alibi_slopes=None deterministic=True return_lse=False return_attn_probs=False "
        "how_v3_bf16_cvt=1 cu_seqlens_q=None cu_seqlens_kv=None sink_ptr=None num_splits=0"
    ),
    "flash_attn_varlen_func": (
        f"q k v {VARLEN} min_seqlen_q=0 dropout_p=0.0 softmax_scale=None logits_soft_cap=0.0 "
        "causal=False window_size=(-1,-1,0) bias=None alibi_slopes=None deterministic=False "
        "return_lse=False return_attn_probs=False how_v3_bf16_cvt=1 block_table=None out=None "
        "cu_seqlens_q_padded=None cu_seqlens_k_padded=None sink_ptr=None"
    ),
    "unified_attention": (
        "q k v out cu_seqlens_q max_seqlen_q seqused_k max_seqlen_k softmax_scale causal "
        "window_size block_table softcap q_descale k_descale v_descale q_scales=None "
        "alibi_slopes=None output_scale=None qq_bias=None sinks=None shuffled_kv_cache=False "
        "skip_reduce=False"
    ),
}
GPT_OSS = {
    # The original has no defaults.
    "attention": "q k v sinks sm_scale=0.125 bandwidth=None start_q=0",
    "attention_ref": "query key value sinks sm_scale=0.125 sliding_window=None start_q=0",
}
SIGNATURES = {flash_attn: FLASH_ATTN, aiter: AITER, gpt_oss: GPT_OSS}


@pytest.mark.parametrize(("module", "name"), [(m, n) for m in SIGNATURES for n in SIGNATURES[m]])
def test_signature(module, name):
    parameters = inspect.signature(getattr(module, name)).parameters.values()
    spelled = [str(p.replace(annotation=p.empty)).replace(" ", "") for p in parameters]
    assert spelled == SIGNATURES[module][name].split()
