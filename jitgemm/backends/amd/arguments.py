"""The arguments of the AMD GEMM kernels."""

from enum import IntEnum
from typing import NamedTuple

from jitgemm.problem.arguments import FLOAT_CODES, MODE_CODES, GemmIntegers, flatten_integers, make_gemm_arguments
from jitgemm.problem.gemm import (
    FLOAT_BYTES,
    VECTOR_BYTES,
    GemmProblem,
    Layout,
    ScaleFormat,
    ceil_div,
    get_scale_shape,
    round_up,
)

SCALE_FORMAT_CODES = {ScaleFormat.ROW: 0, ScaleFormat.BLOCK: 1}  # `enum ScaleFormat` in kernel_src/amd/arguments.h
SINGLE_ROW_TILE = len(MODE_CODES)  # as in kernel_src/amd/arguments.h
_FP32_BYTES = FLOAT_BYTES["float32"]
_MAX_FP32_SCALE_ELEMENTS = 2**31 // _FP32_BYTES

type Int32 = int  # two such fields share one of the launch's int64 values


class ScaleAccess(IntEnum):
    """`enum ScaleAccess` in kernel_src/amd/arguments.h."""

    ANY_LAYOUT = 0
    FP32_SCALARS = 1
    FP32_VECTORS = 2


class TileGrid(NamedTuple):
    """How a launch divides the GEMM among workgroups."""

    row_tiles: int
    column_tiles: int
    splits: int
    k_per_split: int


class FastDivisor(NamedTuple):
    """`struct FastDivisor` in kernel_src/amd/arguments.h."""

    multiplier: Int32
    shift: Int32


class LaunchParameters(NamedTuple):
    """`struct LaunchParameters` in kernel_src/amd/arguments.h."""

    x_group_stride: int
    w_group_stride: int
    output_row_bytes: int
    output_matrix_bytes: int
    output_column_bytes: int
    by_column_tiles: FastDivisor
    by_tiles_per_row_tile: FastDivisor
    mode: Int32
    m: Int32
    n: Int32
    padded_k: Int32
    k_per_split: Int32
    row_tiles: Int32
    column_tiles: Int32
    splits: Int32
    x_row_stride: Int32
    w_row_stride: Int32
    output_type: Int32
    adds_bias: Int32
    scale_access: Int32
    x_scale_row_shift: Int32
    x_scale_row_bytes: Int32
    x_scale_column_bytes: Int32
    w_scale_row_bytes: Int32
    w_scale_column_bytes: Int32


_INT64_PARAMETER_COUNT = LaunchParameters._fields.index("by_column_tiles")


class AmdIntegers(NamedTuple):
    """The integer fields of `struct Arguments` in kernel_src/amd/arguments.h."""

    gemm: GemmIntegers  # the base class
    scale_format: int
    quantization: int
    parameters: LaunchParameters

    def pack_integers(self) -> tuple[int, ...]:
        """Return the fields as int64 values. Only a `multiplier`, which is a low word, may exceed 2**31 - 1."""
        words = flatten_integers(self.parameters[_INT64_PARAMETER_COUNT:])
        pairs = (low | high << 32 for low, high in zip(words[::2], words[1::2], strict=True))
        return (*flatten_integers((self[:-1], self.parameters[:_INT64_PARAMETER_COUNT])), *pairs)


def make_fast_divisor(divisor: int) -> FastDivisor:
    shift = (divisor - 1).bit_length()
    return FastDivisor(ceil_div(1 << (31 + shift), divisor), shift)


def make_amd_arguments(problem: GemmProblem, grid: TileGrid) -> AmdIntegers:
    gemm = make_gemm_arguments(problem)
    output, output_dtype = problem.out, problem.out_dtype
    if grid.splits > 1:
        output, output_dtype = Layout.make_packed(problem.m, problem.n, stacked=True), "float32"
    scale_access = select_scale_access(problem)
    scale_bytes = 0 if scale_access is ScaleAccess.ANY_LAYOUT else _FP32_BYTES  # its strides may not fit their fields
    parameters = LaunchParameters(
        x_group_stride=problem.x.group_stride,
        w_group_stride=problem.w.group_stride,
        output_row_bytes=output.row_stride * FLOAT_BYTES[output_dtype],
        output_matrix_bytes=output.group_stride * FLOAT_BYTES[output_dtype],
        output_column_bytes=output.column_stride * FLOAT_BYTES[output_dtype],
        by_column_tiles=make_fast_divisor(grid.column_tiles),
        by_tiles_per_row_tile=make_fast_divisor(grid.column_tiles * grid.splits),
        mode=SINGLE_ROW_TILE if problem.mode == "dense" and grid.row_tiles == 1 else gemm.mode,
        m=problem.m,
        n=problem.n,
        padded_k=round_up(problem.k, VECTOR_BYTES),  # if that differs from K, x and w are zero-padded copies
        k_per_split=grid.k_per_split,
        row_tiles=grid.row_tiles,
        column_tiles=grid.column_tiles,
        splits=grid.splits,
        x_row_stride=problem.x.row_stride,
        w_row_stride=problem.w.row_stride,
        output_type=FLOAT_CODES[output_dtype],
        adds_bias=int(problem.bias_dtype is not None and grid.splits == 1),
        scale_access=int(scale_access),
        x_scale_row_shift=gemm.x_scales.row_shift,
        x_scale_row_bytes=gemm.x_scales.row_stride * scale_bytes,
        x_scale_column_bytes=gemm.x_scales.column_stride * scale_bytes,
        w_scale_row_bytes=gemm.w_scales.row_stride * scale_bytes,
        w_scale_column_bytes=gemm.w_scales.column_stride * scale_bytes,
    )
    return AmdIntegers(gemm, SCALE_FORMAT_CODES[problem.scale_format], int(problem.quantization), parameters)


def select_scale_access(problem: GemmProblem) -> ScaleAccess:
    """Return the fastest access that supports both scales. Tiles with one K block treat vectors as scalars."""
    access = ScaleAccess.FP32_VECTORS
    for scale, row_count in ((problem.x_scale, problem.m), (problem.w_scale, problem.n)):
        layout, (height, width) = scale.layout, get_scale_shape(scale.kind, row_count, problem.k)
        extent = height * layout.row_stride + width * layout.column_stride
        if scale.dtype != "float32" or extent >= _MAX_FP32_SCALE_ELEMENTS:
            return ScaleAccess.ANY_LAYOUT
        if problem.scale_format is ScaleFormat.ROW and (scale.kind == "block" or layout.group_stride):
            return ScaleAccess.ANY_LAYOUT  # the epilogue's fp32 path applies no row shift and no group stride
        if layout.column_stride != 1 or width % 2:
            access = ScaleAccess.FP32_SCALARS
    return access
