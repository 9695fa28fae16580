"""The arguments of the Hopper kernel. kernel_src/hopper/layout.h documents each field."""

from enum import IntEnum
from typing import NamedTuple

from jitgemm.problem.arguments import GemmIntegers
from jitgemm.problem.kernel import TensorMap

UNUSED_MAP = TensorMap(-1, 0, (), (), (), 0)  # occupies its offset in the struct, but is never encoded
EVICT_NORMAL, EVICT_FIRST = 0x1000000000000000, 0x12F0000000000000  # as in kernel_src/hopper/ptx.h


class StoreMode(IntEnum):
    STORE_SCALAR = 0
    STORE_PAIR = 1
    STORE_TMA = 2


class HopperIntegers(NamedTuple):
    """The int64 fields of `struct Arguments`."""

    gemm: GemmIntegers
    cluster_m: int
    tile_columns: int
    cluster_tiles_n: int
    raster_height: int
    raster_reciprocal: int
    k_tiles_per_split: int
    x_edge_rows: int
    w_edge_rows: int
    prefetch_k: int
    w_cache_policy: int
    out_is_streamed: int
    store_mode: int
    store_delay_ns: int
    quantization: int
    quantizer_row_shift: int
    quantized_x_pitch: int


class OperandMaps(NamedTuple):
    interior: TensorMap
    edge: TensorMap


class HopperTensorMaps(NamedTuple):
    """The tensor maps of `struct Arguments`."""

    x_maps: OperandMaps
    w_maps: OperandMaps
    out_map: TensorMap

    def flatten_maps(self) -> tuple[TensorMap, ...]:
        return tuple(
            tensor_map for field in self for tensor_map in (field if isinstance(field, OperandMaps) else (field,))
        )
