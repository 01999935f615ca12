"""The front ends keep the originals' names, order and defaults."""

import inspect
from pathlib import Path

import pytest

import bandattn
from bandattn.compat import aiter, flash_attn, gpt_oss
from bandattn.compat.flash_attn import cute, hopper, layers, ops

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
DESCALES = "q_descale=None k_descale=None v_descale=None"
BAND_3 = "window_size=(-1,-1) attention_chunk=0"
TAIL_3 = (
    f"softmax_scale=None causal=False qv=None {DESCALES} {BAND_3} softcap=0.0 num_splits=1 "
    "pack_gqa=None deterministic=False sm_margin=0 return_attn_probs=False"
)
COMBINE = "out_partial lse_partial out=None out_dtype=None"
FLASH_ATTN_3 = {
    "flash_attn_func": f"q k v {TAIL_3}",
    "flash_attn_varlen_func": f"q k v {VARLEN} seqused_q=None seqused_k=None {TAIL_3}",
    "flash_attn_qkvpacked_func": (
        f"qkv softmax_scale=None causal=False {DESCALES} {BAND_3} softcap=0.0 deterministic=False "
        "num_heads_q=None sm_margin=0 return_attn_probs=False"
    ),
    "flash_attn_with_kvcache": (
        "q k_cache v_cache k=None v=None qv=None rotary_cos=None rotary_sin=None "
        "cache_seqlens=None cache_batch_idx=None cache_leftpad=None page_table=None "
        "cu_seqlens_q=None cu_seqlens_k_new=None max_seqlen_q=None rotary_seqlens=None "
        f"{DESCALES} softmax_scale=None causal=False {BAND_3} softcap=0.0 rotary_interleaved=True "
        "scheduler_metadata=None num_splits=0 pack_gqa=None sm_margin=0 return_softmax_lse=False"
    ),
    "flash_attn_combine": COMBINE,
    "get_scheduler_metadata": (
        "batch_size max_seqlen_q max_seqlen_k num_heads_q num_heads_kv headdim cache_seqlens "
        "qkv_dtype=torch.bfloat16 headdim_v=None cu_seqlens_q=None cu_seqlens_k_new=None "
        f"cache_leftpad=None page_size=None max_seqlen_k_new=0 causal=False {BAND_3} "
        "has_softcap=False num_splits=0 pack_gqa=None sm_margin=0"
    ),
}
MIDDLE_4 = (
    "softmax_scale=None causal=False window_size=(None,None) learnable_sink=None softcap=0.0 "
    "num_splits=1 pack_gqa=None deterministic=False score_mod=None score_mod_bwd=None mask_mod=None"
)
TAIL_4 = "gather_bwd_recompute_p=False gather_bwd_token_chunk=None config=None scales=None"
FLASH_ATTN_4 = {
    "flash_attn_func": (
        f"q k v qv=None gather_kv_indices=None {MIDDLE_4} aux_tensors=None aux_scalars=None "
        f"block_sparse_tensors=None block_sparse_tensors_bwd=None return_lse=False {TAIL_4}"
    ),
    "flash_attn_varlen_func": (
        "q k v qv=None cu_seqlens_q=None cu_seqlens_k=None max_seqlen_q=None max_seqlen_k=None "
        "min_seqlen_k=None seqused_q=None seqused_k=None gather_kv_indices=None page_table=None "
        f"{MIDDLE_4} block_sparse_tensors=None aux_tensors=None aux_scalars=None return_lse=False "
        f"scheduler_metadata=None seqlen_k_per_split=None disable_scheduler_metadata=False {TAIL_4}"
    ),
    "flash_attn_combine": (
        f"{COMBINE} cu_seqlens=None seqused=None virtual_batch_idx=None return_lse=True"
    ),
}
ROTARY_LAYER = {
    "rotate_half": "x interleaved=False",
    "apply_rotary_emb_torch": "x cos sin interleaved=False",
    "apply_rotary_emb": (
        "x cos sin interleaved=False inplace=False seqlen_offsets=0 cu_seqlens=None max_seqlen=None"
    ),
    "apply_rotary_emb_qkv_": (
        "qkv cos sin cos_k=None sin_k=None interleaved=False seqlen_offsets=0 num_heads_q=None"
    ),
    "apply_rotary_emb_kv_": "kv cos sin interleaved=False seqlen_offsets=0",
    "RotaryEmbedding": "dim base=10000.0 interleaved=False scale_base=None device=None",
}
ROTARY_KERNEL = {
    "apply_rotary": (
        "x cos sin seqlen_offsets=0 cu_seqlens=None max_seqlen=None interleaved=False "
        "inplace=False conjugate=False"
    )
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
SIGNATURES = {
    flash_attn: FLASH_ATTN,
    hopper: FLASH_ATTN_3,
    cute.interface: FLASH_ATTN_4,
    layers.rotary: ROTARY_LAYER,
    ops.triton.rotary: ROTARY_KERNEL,
    aiter: AITER,
    gpt_oss: GPT_OSS,
}


@pytest.mark.parametrize(("module", "name"), [(m, n) for m in SIGNATURES for n in SIGNATURES[m]])
def test_signature(module, name):
    parameters = inspect.signature(getattr(module, name)).parameters.values()
    spelled = [str(p.replace(annotation=p.empty)).replace(" ", "") for p in parameters]
    assert spelled == SIGNATURES[module][name].split()


def test_no_function_that_a_compiler_traces_reads_its_locals():
    """The compiler of torch 2.11 cannot trace `locals()`. The functions that write to a
    cache are never traced."""
    sources = Path(inspect.getfile(aiter)).parents[1].rglob("*.py")
    pending = [compile(path.read_text(), path.name, "exec") for path in sources]
    for code in pending:
        pending += filter(inspect.iscode, code.co_consts)
    assert {code.co_filename for code in pending if "locals" in code.co_names} == {"_cache.py"}


def test_attention_hands_on_every_argument(monkeypatch):
    given = {name: object() for name in inspect.signature(bandattn.attention).parameters}
    monkeypatch.setattr(bandattn._attention, "run", lambda name, arguments: arguments)
    assert bandattn.attention(**given) == given
