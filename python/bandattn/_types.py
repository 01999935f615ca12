"""The types of the public functions' arguments."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypedDict, TypeVar

from numpy.typing import DTypeLike, NDArray

if TYPE_CHECKING:
    import torch

    AnyArray: TypeAlias = NDArray[Any] | torch.Tensor
    DType: TypeAlias = DTypeLike | torch.dtype
    Array = TypeVar("Array", NDArray[Any], torch.Tensor)
else:
    AnyArray = DType = Any
    Array = TypeVar("Array")

Values: TypeAlias = AnyArray | Sequence[Any]
PerSequence: TypeAlias = int | Values
Alignment: TypeAlias = Literal["top_left", "bottom_right"]
BlockFormat: TypeAlias = Literal["q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl"]
Scale: TypeAlias = float | Values


class BandOptions(TypedDict, total=False):
    causal: bool
    window: int | None
    left: int | None
    right: int | None
    align: Alignment | None
    q_offset: PerSequence | None
    q_len: PerSequence | None
    kv_start: PerSequence | None
    kv_len: PerSequence | None
    kv_origin: PerSequence | None
    sink_tokens: int
    chunk: int | None
    key_range: Values | None


class IndexerOptions(BandOptions, total=False):
    mask: Values | None
    k_format: BlockFormat | None
    k_scale: Scale | None
    cu_seqlens_q: Values | None
    cu_seqlens_k: Values | None
    block_table: Values | None
    ring: bool


class Options(IndexerOptions, total=False):
    scale: float | None
    sinks: Values | None
    softcap: float | None
    alibi_slopes: Values | None
    key_blocks: Values | None
    block_size: tuple[int, int] | None
    v_format: BlockFormat | None
    v_scale: Scale | None
    dropout: float
    seed: int | None
    compute: DType | None
    invariant: bool
