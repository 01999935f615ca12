"""What a default config lacks for a tiny model to run, or for its attention to show."""

_BERT = {"model_type": "bert"}
_EFFICIENTNET = {"image_size": 64, "depth_coefficient": 0.1}
_DECODER = {"model_type": "gpt2", "add_cross_attention": True, "is_decoder": True}

# For the config's constructor.
ARGUMENTS = {
    "encoder-decoder": {"encoder": _BERT, "decoder": _DECODER},
    "speech-encoder-decoder": {"encoder": {"model_type": "wav2vec2"}, "decoder": _DECODER},
    "vision-encoder-decoder": {"encoder": {"model_type": "vit"}, "decoder": _DECODER},
    "vision-text-dual-encoder": {"vision_config": {"model_type": "vit"}, "text_config": _BERT},
    "align_vision_model": _EFFICIENTNET,
    "efficientnet": _EFFICIENTNET,
    "align": {"vision_config": _EFFICIENTNET},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "bamba": {"num_hidden_layers": 2, "attn_layer_indices": [1]},
    "granitemoehybrid": {
        "num_hidden_layers": 2,
        "layer_types": ["linear_attention", "full_attention"],
    },
    "lfm2_moe": {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]},
    "gemma4": {"vision_config": {}},
    "gemma4_unified": {"vision_config": {}},
    "dory": {"num_hidden_layers": 3, "n_input_layers": 1, "n_output_layers": 1},
    "chameleon": {"vocabulary_map": {"<image>": 120}},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
}

# For fields that are None.
OPEN_SIZES = {
    "head_dim": 16,
    "num_key_value_heads": 2,
    "vocab_size": 128,
    "pad_token_id": 0,
    **dict.fromkeys(("num_experts", "n_routed_experts"), 4),
    **dict.fromkeys(("num_experts_per_tok", "top_k_experts"), 2),
    "n_shared_experts": 1,
    "moe_intermediate_size": 32,
    "vocabulary_map": {"<image>": 120, "IMGIMGBZ": 121},
    **dict.fromkeys(("indexer_n_heads", "indexer_compress_ratio"), 2),
    "indexer_kv_heads": 1,
    "indexer_head_dim": 16,
    "indexer_budget": 4,
    "mlp_layer_types": ["dense", "sparse"],
}

_THREE_AXES = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [3, 3, 2]}

# For shrunken configs, at any depth, by a pattern of their model type.
OVERRIDES = {
    "minimax_m3_vl_text": {"layer_types": ["indexed_attention", "full_attention"]},
    "gemma3|t5gemma2_encoder": {"mm_tokens_per_image": 4},
    "mamba2": {"num_heads": 8, "n_groups": 1},
    "ernie4_5_vl_moe_text|paddleocr_vl_text": {"rope_parameters": _THREE_AXES},
    "llama4_vision_model": {
        "intermediate_size": 256,
        "projector_input_dim": 64,
        "projector_output_dim": 64,
        "vision_output_dim": 64,
    },
    "llava_next|llava_next_video|llava_onevision": {"image_grid_pinpoints": [[56, 56]]},
    "sam(_hq)?_vision_model": {"output_channels": 64, "num_pos_feats": 32},
    "blip-2|instructblip(video)?": {"image_token_index": 120, "video_token_index": 120},
    "bailing_hybrid": {"num_local_experts": 4, "num_experts": 16},
    "dots3_note_text": {"head_dim": 8},
    "sam(_hq)?_prompt_encoder": {"image_embedding_size": 4},
    "t5gemma2_(text|decoder)": {"dropout_rate": 0.0},
    "pix2struct_text_model": {"initializer_range": 0.02},
    "step3p5": {"sliding_window": 4},
    "unlimited_ocr_text|dots3_note_text": {"num_key_value_heads": 4, "swa_num_key_value_heads": 4},
    "qwen3_omni_moe_talker_text": {"shared_expert_intermediate_size": 32},
    "instructblip(video)?|blip-2": {"num_query_tokens": 4},
    "patchtsmixer": {"self_attn": True},
    "blt": {"encoder_hash_byte_group_vocab": 128, "use_cache": False},
    "moonshine_streaming": {"num_key_value_heads": 4},
    "musicgen_decoder|musicgen_melody_decoder": {"num_codebooks": 1},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _THREE_AXES}},
    "perceiver": {"d_latents": 64, "num_latents": 8, "num_self_attends_per_block": 2},
    "nllb-moe": {"encoder_sparse_step": 2, "decoder_sparse_step": 2},
    "mistral3": {"spatial_merge_size": 1},
}
