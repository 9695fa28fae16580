"""Launch configurations of the copy kernel, which both backends compile from kernel_src/copy.cpp."""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

from jitgemm.problem.arguments import FLOAT_CODES, flatten_integers, make_operand_struct
from jitgemm.problem.gemm import FLOAT_BYTES, VECTOR_BYTES, Layout, ceil_div
from jitgemm.problem.kernel import KernelSpec, LaunchConfig

_THREADS = 256
_ROWS_PER_THREAD = 4
_TILE_ROWS_SHIFT = 5  # log2 of the threads along the rows of a column-major tile


class CopyOperation(IntEnum):
    COPY_BYTES = 0
    CONVERT_TO_FN = 1
    CONVERT_TO_FNUZ = 2
    DEQUANTIZE_FN = 3
    DEQUANTIZE_FNUZ = 4


class CopyOperands(NamedTuple):
    """The pointers and floats of the kernel's `struct Arguments`. Each call passes a plain tuple in this order."""

    sources_0: int
    sources_1: int
    destinations_0: int
    destinations_1: int
    scales: int
    converted_scales: int
    scale_value: float  # read if `scales` is null
    scale_factor: float  # of the converted scales


class CopyLayout(NamedTuple):
    groups: int
    rows: int
    columns: int
    stored_columns: int
    source_row_stride: int
    source_column_stride: int
    source_group_stride: int
    source_extent: int
    destination_row_stride: int
    destination_group_stride: int
    tiles_m: int
    tiles_k: int
    is_column_major: int


class ScaleIndexing(NamedTuple):
    """An element's scale is at its row and column, each shifted right and multiplied by its stride."""

    row_stride: int = 0
    column_stride: int = 0
    group_stride: int = 0
    row_shift: int = 0
    column_shift: int = 0
    type: int = FLOAT_CODES["float32"]


class CopyIntegers(NamedTuple):
    """The int64 fields of the kernel's `struct Arguments`."""

    layouts_0: CopyLayout
    layouts_1: CopyLayout
    first_block_count: int
    operation: int
    destination_type: int
    scale_indexing: ScaleIndexing
    converted_scale_count: int
    block_count: int


OPERANDS = make_operand_struct(CopyOperands)
NO_SCALES = ScaleIndexing()


class MatrixCopy(NamedTuple):
    """A non-empty batch of byte matrices and its row-major destination, whose strides are in its own elements."""

    groups: int
    rows: int
    columns: int
    source: Layout
    destination: Layout
    padding_columns: int = 0  # zeros after each row, up to a multiple of 16 bytes

    @property
    def source_extent(self) -> int:
        return self._get_extent(self.source, self.columns)

    @property
    def destination_extent(self) -> int:
        return self._get_extent(self.destination, self.columns + self.padding_columns)

    def _get_extent(self, layout: Layout, column_count: int) -> int:
        last_row = (self.groups - 1) * layout.group_stride + (self.rows - 1) * layout.row_stride
        return last_row + (column_count - 1) * layout.column_stride + 1


def build_launch(
    target: str,
    copies: Sequence[MatrixCopy],
    operation: CopyOperation = CopyOperation.COPY_BYTES,
    destination_dtype: str | None = None,
    scale_indexing: ScaleIndexing = NO_SCALES,
    converted_scale_count: int = 0,
) -> LaunchConfig:
    """Return the launch for one or two `copies`. Dequantization takes one copy and a `destination_dtype`."""
    element_bytes = FLOAT_BYTES[destination_dtype] if destination_dtype else 1
    layouts, block_counts = zip(*(_partition_copy(copy, element_bytes) for copy in copies), strict=True)
    block_count = sum(block_counts)
    if block_count * _THREADS >= 2**32:
        rows, columns = copies[-1].groups * copies[-1].rows, copies[-1].columns
        raise ValueError(
            f"a {rows:,}×{columns:,} tensor exceeds the range of the copy kernel's 32-bit indices; split the tensor"
        )
    integers = CopyIntegers(
        layouts_0=layouts[0],
        layouts_1=layouts[-1],
        first_block_count=block_counts[0],
        operation=operation,
        destination_type=FLOAT_CODES[destination_dtype or "float32"],
        scale_indexing=scale_indexing,
        converted_scale_count=converted_scale_count,
        block_count=block_count,
    )
    return LaunchConfig(get_kernel(target), (block_count, 1, 1), _THREADS, flatten_integers(integers))


def get_kernel(target: str) -> KernelSpec:
    constants = {"THREADS": _THREADS, "TILE_ROWS_SHIFT": _TILE_ROWS_SHIFT}
    return KernelSpec(target, "copy_matrices", "copy.cpp", tuple(constants.items()))


def _partition_copy(copy: MatrixCopy, element_bytes: int) -> tuple[CopyLayout, int]:
    """Return the kernel's description of `copy` and its workgroup count."""
    tiles_m, tiles_k = ceil_div(copy.rows, _ROWS_PER_THREAD), ceil_div(copy.columns, VECTOR_BYTES // element_bytes)
    if is_column_major := copy.source.column_stride != 1 and copy.source.row_stride == 1:
        tiles_m, tiles_k = ceil_div(tiles_m, 1 << _TILE_ROWS_SHIFT), ceil_div(tiles_k, _THREADS >> _TILE_ROWS_SHIFT)
    layout = CopyLayout(
        groups=copy.groups,
        rows=copy.rows,
        columns=copy.columns,
        stored_columns=copy.columns + copy.padding_columns,
        source_row_stride=copy.source.row_stride,
        source_column_stride=copy.source.column_stride,
        source_group_stride=copy.source.group_stride,
        source_extent=copy.source_extent,
        destination_row_stride=copy.destination.row_stride * element_bytes,
        destination_group_stride=copy.destination.group_stride * element_bytes,
        tiles_m=tiles_m,
        tiles_k=tiles_k,
        is_column_major=is_column_major,
    )
    return layout, ceil_div(copy.groups * tiles_m * tiles_k, 1 if is_column_major else _THREADS)
