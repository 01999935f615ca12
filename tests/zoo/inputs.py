"""Guesses a model's inputs from its signature and config. Each guess is then tried."""

import inspect
from contextlib import suppress

import torch

BATCH, TOKENS, FRAMES, LARGEST_IMAGE = 2, 13, 64, 600


def _field(config, *names, default=None):
    """From the config, or else from that of its vision or audio part."""
    parts = [getattr(config, part, None) for part in config.sub_configs if "text" not in part]
    for owner in (config, *parts):
        for name in names:
            with suppress(Exception):
                if value := getattr(owner, name):
                    return value
    return default


def _pair(size):
    return tuple(size)[-2:] if isinstance(size, (list, tuple)) else (size, size)


def _tokens(length=TOKENS):
    return torch.randint(5, 25, (BATCH, length))


def _patches(config, names):
    """Images as flat patches with their grids, as Qwen2-VL's family takes them."""
    patch = _pair(_field(config, "patch_size", default=14))[0]
    grid = torch.tensor([[1, 4, 4]] * BATCH)
    count, frames = int(grid.prod(-1).sum()), _field(config, "temporal_patch_size", default=1)
    grid_name = next(name for name in names if name.endswith("grid_thw"))
    name = "pixel_values" if "pixel_values" in names else "hidden_states"
    for shape in (
        (count, 3 * frames * patch**2),
        (count, 3, patch, patch),
        (1, count, 3, patch, patch),
        (count, 6 * patch**2),
    ):
        yield {name: torch.randn(shape), grid_name: grid}


def _images(config, names):
    if any(name.endswith("grid_thw") for name in names):
        yield from _patches(config, names)
    name = next((n for n in ("pixel_values", "pixel_values_videos") if n in names), None)
    if name is None:
        return
    size = _pair(_field(config, "image_size", "img_size", default=128))
    size = size if max(size) <= LARGEST_IMAGE else (256, 256)
    channels, frames = (
        _field(config, "num_channels", default=3),
        _field(config, "num_frames", default=2),
    )
    patch = _pair(_field(config, "patch_size", default=16))[0]
    shapes = (
        (channels, *size),
        (frames, channels, *size),
        (1, channels, *size),
        (2, channels, *size),
    )
    for shape in dict.fromkeys(shapes):
        images = {name: torch.randn(BATCH, *shape)}
        yield images
        if "image_attention_mask" in names:
            yield images | {"image_attention_mask": torch.ones(BATCH, TOKENS, shape[0])}
        if "image_sizes" in names:
            yield images | {"image_sizes": torch.tensor([size] * BATCH)}
    flat = {name: torch.randn(BATCH, 36, channels * patch**2)}
    grid = torch.cartesian_prod(torch.arange(6), torch.arange(6)).expand(BATCH, -1, -1)
    more = {
        "spatial_shapes": torch.tensor([[6, 6], [5, 6]]),
        "pixel_attention_mask": (torch.arange(36) < torch.tensor([[36], [30]])).long(),
        "pixel_position_ids": grid,
        "image_position_ids": grid,
    }
    yield flat | {name: x for name, x in more.items() if name in names}


def _sounds(config, names):
    if "input_values" in names:
        for shape in (
            (3840,),
            (1, 3840),
            (_field(config, "max_length"), _field(config, "num_mel_bins")),
        ):
            if None not in shape:
                yield {"input_values": torch.randn(BATCH, *shape)}
    if "input_features" in names:
        known = (
            "num_mel_bins",
            "feature_projection_input_dim",
            "input_feat_per_channel",
            "input_dim",
        )
        for bins in dict.fromkeys(
            [_field(config, *known, "feature_size", default=80), 128, 160, 320]
        ):
            whole = 2 * _field(config, "max_source_positions", default=FRAMES)
            for shape in ((FRAMES, bins), (bins, FRAMES), (bins, whole)):
                yield {"input_features": torch.randn(BATCH, *shape)}


def _learned_queries(config, names):
    """A Q-Former's. At best, one set serves the whole batch."""
    if "query_embeds" in names:
        keys = torch.randn(BATCH, TOKENS, _field(config, "encoder_hidden_size"))
        text = {"input_ids": _tokens()} if "input_ids" in names else {}
        for batch in (1, BATCH):
            queries = torch.randn(batch, 5, config.hidden_size)
            yield {"query_embeds": queries, "encoder_hidden_states": keys, **text}


def _others(config, names):
    width = _field(config, "hidden_size", default=64)
    if "flattened_patches" in names:
        patches = torch.randn(BATCH, TOKENS, 2 + _field(config, "patch_embed_hidden_size"))
        patches[..., :2] = 1
        yield {"flattened_patches": patches}
    if "past_values" in names:
        length = _field(config, "context_length", default=FRAMES)
        for shape in ((length, _field(config, "num_input_channels", default=1)), (length,)):
            yield {"past_values": torch.randn(BATCH, *shape)}
    for name in ("inputs_embeds", "hidden_states", "inputs"):
        if name in names:
            yield {name: torch.randn(BATCH, TOKENS, width)}


def _with_placeholders(model, image):
    """Text that holds as many image tokens as the vision tower gives."""
    features = model.get_image_features(**image)
    features = getattr(features, "pooler_output", features)
    count = sum(x.numel() // x.shape[-1] for x in features) // BATCH
    assert count <= 300
    ids = _tokens(TOKENS + count)
    ids[:, 5 : 5 + count] = model.config.image_token_id
    is_image = (ids == model.config.image_token_id).long()
    names = inspect.signature(model.forward).parameters
    kinds = {name: is_image for name in ("token_type_ids", "mm_token_type_ids") if name in names}
    return {"input_ids": ids, **kinds, **image}


def _required(names, inputs):
    """Lengths and masks that some encoders cannot do without."""
    sound = inputs.get("input_features", inputs.get("hidden_states"))
    if sound is None:
        return {}
    real = torch.ones(
        BATCH, FRAMES if FRAMES in sound.shape else max(sound.shape[1:]), dtype=torch.long
    )
    needed = [name for name, parameter in names.items() if parameter.default is parameter.empty]
    return {name: real for name in ("input_features_mask", "mask") if name in needed}


def guesses(model):
    """Keyword arguments for the model, those with the most modalities first."""
    config, names = model.config, inspect.signature(model.forward).parameters
    torch.manual_seed(1)
    media = [*_images(config, names), *_sounds(config, names)]
    text = {"input_ids": _tokens()} if "input_ids" in names else {}
    decoder = {"decoder_input_ids": _tokens(7)} if "decoder_input_ids" in names else {}
    if "lang_ids" in names:
        text["lang_ids"] = torch.zeros(BATCH, dtype=torch.long)
    if "bbox" in names:
        text["bbox"] = torch.tensor([1, 2, 5, 9]).expand(BATCH, TOKENS, 4)
    if "qformer_input_ids" in names:
        media = [one | {"qformer_input_ids": _tokens(3)} for one in media]
    has_placeholders = text and getattr(config, "image_token_id", None) is not None
    for one in media if has_placeholders else ():
        with suppress(Exception):
            yield _with_placeholders(model, one) | decoder
    together = [] if has_placeholders else [text | one for one in media]
    alone = [text, *media] if text else []
    for inputs in (*together, *_learned_queries(config, names), *alone, *_others(config, names)):
        yield inputs | decoder | _required(names, inputs)
