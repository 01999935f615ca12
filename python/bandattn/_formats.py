"""The arguments that describe a quantised cache: its block format, and its scale."""

from typing import Any, NamedTuple

import numpy as np

from . import _core
from ._arrays import is_array, prepare_array

BLOCK_CHANNELS = 32


class Format(NamedTuple):
    id: int  # in bandattn.h
    block_bytes: int


FORMATS = {name: Format(*entry) for name, entry in _core.block_formats().items()}


def format_named(name: str, value: object) -> Format:
    if not isinstance(value, str) or value not in FORMATS:
        known = ", ".join(f'"{known}"' for known in FORMATS)
        raise ValueError(f"{name} is {value!r}: it must be one of {known}. int8 and fp8 need none")
    return FORMATS[value]


def channels(name: str, cache: Any, block_format: object) -> tuple[int, ...]:
    """The cache's last axis in channels, as a tuple that is empty for a rank of 0."""
    if block_format is None:
        return tuple(cache.shape)[-1:]
    block_bytes = format_named(name, block_format).block_bytes
    return tuple(size // block_bytes * BLOCK_CHANNELS for size in cache.shape[-1:])


def prepare_scale(name: str, value: Any) -> object:
    """Numbers and lists become float32."""
    if is_array(value):
        return prepare_array(name, value)
    numbers = np.asarray(prepare_array(name, value))
    if numbers.dtype.kind == "b":
        raise TypeError(f"{name} is {value!r}: it must be a number, or an array of them")
    return numbers.astype(np.float32)
