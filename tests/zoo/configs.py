"""Shrinks an architecture's default config, by the names of its fields."""

import copy
import re

from transformers import PreTrainedConfig

from .overrides import ARGUMENTS, OPEN_SIZES, OVERRIDES

LAYERS, FEW_LAYERS, WINDOW, VOCABULARY = 2, 3, 4, 128

DEPTH = re.compile(
    r"(?!.*(kv_shared|dense|mtp|nextn|conv_layers|feat_extract|pos_emb|residual|lstm|first|per_))"
    r"(?!.*(input_|output_|recurrent))(.*layers|n_layer|depth|.*_depth|num_blocks|num_layer)$"
)
# Sizes that no other field depends on, and the most that each may be.
FREE_SIZES = {
    r".*(intermediate_size|ffn_dim|ffn_hidden_size|dim_feedforward).*": 32,
    r".*(d_ff|d_inner|n_inner|mlp_dim).*|dff": 32,
    r"(n|num|moe_num)_(local_|routed_)?experts": 4,
    r"num_experts_per_tok(en)?|moe_top_?k|top_k_experts|moe_k": 2,
    r"n_group|num_group|topk_group": 1,
    r"sliding_window(_size)?|attention_chunk_size|local_attention|attention_window_size": WINDOW,
    r"index_topk": 4,
    r"index_topk_blocks|index_block_size|index_n_heads": 2,
    r"first_k_dense_replace|num_dense_layers": 1,
    r"num_kv_shared_layers|num_nextn_predict_layers": 0,
    r"max_position_embeddings|n_positions": 4096,
    r"(mamba_)?chunk_size": 16,
    r"max_source_positions": 32,
    r"num_queries": 10,
}
WIDTHS = {
    r"(.*_)?(hidden_size|d_model|n_embd|embed_dim|hidden_dim|embedding_size|emb_dim|embedding_dim)"
    r"|dim|width|model_dim|projection_dim|output_dim": 64,
    r"(.*_)?(num_key_value_heads|kv_heads|num_query_groups)": 2,
    r"(?!mamba|index).*(heads|n_head)": 4,
    r"(swa_)?qk_(rope|nope)_head_dim|rotary_dim": 8,
    r"(?!mamba).*(head_dim|head_size|d_kv|kv_channels|d_head)|.*lora_rank": 16,
}


def _limit(table, name, value):
    most = next((most for pattern, most in table.items() if re.fullmatch(pattern, name)), value)
    return min(value, most)


def _narrowed(name, value, fields):
    if re.fullmatch(r".*token_(id|index)|pad_index", name) and value >= VOCABULARY:
        return VOCABULARY - 1 - value % 61  # special tokens mostly stay distinct
    if "vocab_size" in name:
        return min(value, VOCABULARY)
    if name == "image_size" and type(fields.get("patch_size")) is int and "depths" not in fields:
        return min(value, 4 * fields["patch_size"])
    return _limit(WIDTHS, name, value)


def _of_each_kind(kinds):
    """The first layers that differ, so that a hybrid keeps all of its kinds."""
    first = sorted({str(kind): kinds.index(kind) for kind in kinds}.values())[:4]
    return first if len(first) >= LAYERS else list(range(min(LAYERS, len(kinds))))


def _shrink(config, narrow, shallow):
    fields = dict(vars(config))
    depth = getattr(config, "num_hidden_layers", None)
    depth = depth if type(depth) is int and depth > FEW_LAYERS and shallow else None
    kinds = next(
        (fields[n] for n in ("layer_types", "layers_block_type") if fields.get(n)),
        [0] * (depth or 0),
    )
    kept = _of_each_kind(list(kinds)) if depth else []

    for name, value in fields.items():
        if isinstance(value, PreTrainedConfig):
            _shrink(value, narrow, shallow)
        elif type(value) is int:
            value = _limit(FREE_SIZES, name, value)
            value = _narrowed(name, value, fields) if narrow else value
            if shallow and DEPTH.match(name) and value > FEW_LAYERS:
                value = len(kept) if value == depth else LAYERS
        elif not shallow:
            continue
        elif isinstance(value, (list, tuple)) and len(value) == depth and not name.startswith("_"):
            value = [value[n] for n in kept]
        elif name == "depths" and isinstance(value, (list, tuple)):
            value = [min(n, LAYERS) for n in value]
        elif name.endswith(("indexes", "feature_layer")) and isinstance(value, (list, tuple)):
            value = value and [0] * len(value)
        vars(config)[name] = value
    if narrow:
        _fit_widths(config, fields)


def _fit_widths(config, before):
    """Restores the relations between sizes that shrinking broke."""
    fields = vars(config)
    ungrouped = before.get("num_key_value_heads", 0) == before.get("num_attention_heads")
    if ungrouped and ("kv_lora_rank" in before or not hasattr(config, "use_cache")):
        fields["num_key_value_heads"] = fields["num_attention_heads"]
    if before.get("qk_rope_head_dim") and before.get("head_dim") == before["qk_rope_head_dim"]:
        fields["head_dim"] = fields["qk_rope_head_dim"]
    if "mamba_n_heads" in fields:
        inner = fields.get("mamba_d_ssm") or fields.get("mamba_expand", 2) * fields["hidden_size"]
        fields["mamba_n_heads"], fields["mamba_d_head"] = 4, inner // 4

    ropes = fields.get("rope_parameters")
    has_axes = "mrope_section" in getattr(config, "ignore_keys_at_rope_validation", ())
    for rope in [ropes, *ropes.values()] if isinstance(ropes, dict) else ():
        if isinstance(rope, dict) and (has_axes or "mrope_section" in rope):
            pairs = int((fields.get("head_dim") or 16) * rope.get("partial_rotary_factor", 1)) // 2
            rope["mrope_section"] = [pairs - 2 * (pairs // 3), pairs // 3, pairs // 3]


def _fill(config):
    """Gives a value to the sizes that the defaults leave open, and that a model then trips over."""
    for name, value in list(vars(config).items()):
        if isinstance(value, PreTrainedConfig):
            _fill(value)
        elif value is None and name in OPEN_SIZES:
            vars(config)[name] = OPEN_SIZES[name]


def _override(config):
    for value in vars(config).values():
        if isinstance(value, PreTrainedConfig):
            _override(value)
    for pattern, fields in OVERRIDES.items():
        if re.fullmatch(pattern, config.model_type):
            for path, value in fields.items():
                owner, _, name = path.rpartition(".")
                vars(getattr(config, owner) if owner else config)[name] = copy.deepcopy(value)


def tiny_configs(config_class):
    """Candidates, the smallest first. A later one keeps more of the default's sizes."""
    default = config_class(**copy.deepcopy(ARGUMENTS.get(config_class.model_type, {})))
    for narrow, shallow, fills in ((1, 1, 1), (1, 1, 0), (0, 1, 0), (1, 0, 1), (0, 0, 0)):
        config = copy.deepcopy(default)
        _shrink(config, narrow, shallow)
        if fills:
            _fill(config)
        if narrow:
            _override(config)
        yield config
