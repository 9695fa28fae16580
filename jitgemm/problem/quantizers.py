"""Launch configurations of the quantizer, which both backends compile from kernel_src/quantize*.cpp."""

from enum import IntEnum
from typing import NamedTuple

from jitgemm.problem import copies
from jitgemm.problem.arguments import FLOAT_CODES, make_operand_struct
from jitgemm.problem.gemm import (
    BROADCAST,
    FLOAT_BYTES,
    SCALE_BLOCK,
    VECTOR_BYTES,
    Layout,
    ScaleKind,
    ceil_div,
    get_scale_shape,
)
from jitgemm.problem.kernel import KernelSpec, LaunchConfig
from jitgemm.targets import get_target

FP8_LIMITS = {"float8_e4m3fn": 448, "float8_e4m3fnuz": 224}  # both formats then represent the same real values

VECTOR_SIZE = 8  # elements per load, as in kernel_src/quantize_math.h
_VECTORS_PER_THREAD = 4  # cached in registers between the amax reduction and the conversion
_MIN_THREADS = 256
_MAX_THREADS = 512  # enough to cache a 128×128 block
_MAX_PARTIAL_AMAX_COUNT = 2048  # each workgroup of the second per-tensor launch reads all of them

_TRANSPOSING_THREADS = 256
_MAX_ROW_THREADS = 8  # their 16-byte loads cover a cache line
_CLUSTER_ROW_THREADS = 4  # a narrower tile, so that a cluster caches more of each row
_MAX_ROW_LANES = 4  # the adjacent lanes among those threads
_MIN_TILE_ROWS = 16  # a row's threads must fit in a warp
_MAX_ROW_PARTIAL_COUNT = 32


class Pass(IntEnum):
    DYNAMIC_SCALE = 0  # compute each region's amax and convert the region
    STATIC_SCALE = 1  # convert with `fixed_scale`
    PARTIAL_AMAX = 2  # first of two launches: write each region's amax to the workspace
    REDUCED_SCALE = 3  # second of two launches: reduce the workspace and convert


class QuantizeOperands(NamedTuple):
    """The pointers and floats of `struct QuantizeArguments`. Each call passes a plain tuple in this order."""

    x: int
    q: int
    scale: int
    fixed_scale: int
    scale_ub: int
    partial_amax: int
    fixed_scale_value: float  # read if `fixed_scale` is null
    scale_ub_value: float  # read if `scale_ub` is null


class CommonIntegers(NamedTuple):
    """The int64 fields of `struct QuantizeArguments`, which each kernel's own fields follow."""

    groups: int
    rows: int
    k: int
    x_row_stride: int
    x_column_stride: int
    x_group_stride: int
    fixed_row_stride: int
    fixed_column_stride: int
    fixed_group_stride: int
    input_scale_type: int
    per_tensor: int
    limit: int
    non_native_format: int
    pass_kind: int


class QuantizeIntegers(NamedTuple):
    """The fields of `struct Arguments` in quantize.cpp."""

    region_height: int
    region_width_shift: int
    regions_m: int
    regions_k: int
    region_count: int
    region_threads_shift: int
    iteration_count: int
    vectorized: int


class TransposedIntegers(NamedTuple):
    """The fields of `struct Arguments` in quantize_transposed.cpp."""

    x_type: int
    x_extent: int
    row_lanes_shift: int
    row_threads_shift: int
    tiles_m: int
    tiles_k: int
    iteration_count: int
    region_height_shift: int
    scales_m: int
    scales_k: int
    partial_count: int


OPERANDS = make_operand_struct(QuantizeOperands)


class QuantizeProblem(NamedTuple):
    """A batch of matrices to convert to a contiguous FP8 tensor with contiguous scales."""

    groups: int
    rows: int
    k: int
    x: Layout
    x_dtype: str
    per: ScaleKind
    fp8: str
    limit: int
    fixed: Layout | None = None  # the layout of the static scale, if there is one
    input_scale_dtype: str = "float32"  # of the static scale or of `scale_ub`


class QuantizeLaunches(NamedTuple):
    launches: tuple[LaunchConfig, ...]
    workspace_bytes: int


class _Regions(NamedTuple):
    """A partition of the input into rectangles, each with one amax and processed by one thread group."""

    height: int
    width_shift: int  # log2 of the width in vectors
    count_m: int
    count_k: int
    total_count: int


def is_column_major(x: Layout) -> bool:
    """Whether x needs the transposing kernel."""
    return x.column_stride != 1 and x.row_stride == 1


def build_launches(problem: QuantizeProblem, target: str) -> QuantizeLaunches:
    return (_build_transposing_launches if is_column_major(problem.x) else _build_row_major_launches)(problem, target)


def list_kernels(target: str) -> tuple[KernelSpec, ...]:
    """Return the kernels that do not depend on a weight: the quantizers and the copy kernel."""
    thread_counts = (_MIN_THREADS, _MAX_THREADS)
    row_major = (_make_kernel_spec(target, dtype, threads) for dtype in FLOAT_BYTES for threads in thread_counts)
    return (*row_major, _make_transposing_kernel_spec(target), copies.get_kernel(target))


def _build_row_major_launches(problem: QuantizeProblem, target: str) -> QuantizeLaunches:
    regions, per_tensor = _partition_into_regions(problem), problem.per == "tensor"
    region_vectors = regions.height << regions.width_shift
    region_threads = min(
        1 << _ceil_log2(ceil_div(region_vectors, _VECTORS_PER_THREAD)), _MIN_THREADS if per_tensor else _MAX_THREADS
    )
    threads = max(region_threads, _MIN_THREADS)
    workgroup_count = ceil_div(regions.total_count * region_threads, threads)
    _check_index_range(problem, workgroup_count * threads, region_vectors * VECTOR_SIZE)
    integers = QuantizeIntegers(
        region_height=regions.height,
        region_width_shift=regions.width_shift,
        regions_m=regions.count_m,
        regions_k=regions.count_k,
        region_count=regions.total_count,
        region_threads_shift=_ceil_log2(region_threads),
        iteration_count=ceil_div(region_vectors, region_threads * _VECTORS_PER_THREAD),
        vectorized=_can_load_vectors(problem),
    )
    launch = LaunchConfig(
        _make_kernel_spec(target, problem.x_dtype, threads), (workgroup_count, 1, 1), threads, integers
    )
    return _add_passes(problem, launch, regions.total_count if per_tensor else 0)


def _build_transposing_launches(problem: QuantizeProblem, target: str) -> QuantizeLaunches:
    groups, rows, k, x = problem[:4]
    element_bytes, is_dynamic = FLOAT_BYTES[problem.x_dtype], problem.fixed is None
    thread_rows, max_cluster_size = VECTOR_BYTES // element_bytes, get_target(target).max_cluster_size
    splits_rows = problem.per == "row" and is_dynamic
    if problem.per in ("group", "block"):
        block_row_threads = SCALE_BLOCK // thread_rows if problem.per == "block" else 0
        row_threads = max(_TRANSPOSING_THREADS * VECTOR_SIZE // SCALE_BLOCK, block_row_threads)
    else:
        row_threads = _CLUSTER_ROW_THREADS if splits_rows and max_cluster_size > 1 else _MAX_ROW_THREADS
        while row_threads * thread_rows >= 2 * max(rows, _MIN_TILE_ROWS):
            row_threads //= 2
    tile_rows = row_threads * thread_rows
    iteration_columns = _TRANSPOSING_THREADS // row_threads * VECTOR_SIZE
    max_tiles_k = max_cluster_size if max_cluster_size > 1 else _MAX_ROW_PARTIAL_COUNT
    iteration_count = ceil_div(ceil_div(k, max_tiles_k) if splits_rows else SCALE_BLOCK, iteration_columns)
    tiles_m, tiles_k = ceil_div(rows, tile_rows), ceil_div(k, iteration_count * iteration_columns)
    _check_index_range(problem, groups * tiles_m * tiles_k * _TRANSPOSING_THREADS, k)

    amax_launches, partial_count = None, tiles_k if splits_rows else 1
    if problem.per == "tensor" and is_dynamic:  # the amax does not depend on the order of the axes
        height, width = (1, k * rows) if x.column_stride == rows else (k, rows)  # one row is aligned more often
        layout = x._replace(row_stride=x.column_stride if height > 1 else 0, column_stride=1)
        amax_launches = _build_row_major_launches(problem._replace(rows=height, k=width, x=layout), target)
        partial_count = amax_launches.workspace_bytes // FLOAT_BYTES["float32"]
    scales_m, scales_k = get_scale_shape(problem.per, rows, k)
    integers = TransposedIntegers(
        x_type=FLOAT_CODES[problem.x_dtype],
        x_extent=((groups - 1) * x.group_stride + (k - 1) * x.column_stride + rows) * element_bytes,
        row_lanes_shift=_ceil_log2(min(row_threads, _MAX_ROW_LANES)),
        row_threads_shift=_ceil_log2(row_threads),
        tiles_m=tiles_m,
        tiles_k=tiles_k,
        iteration_count=iteration_count,
        region_height_shift=_ceil_log2({"tensor": tile_rows, "block": SCALE_BLOCK}.get(problem.per, 1)),
        scales_m=scales_m,
        scales_k=scales_k,
        partial_count=partial_count,
    )
    grid = (groups * tiles_m * tiles_k, 1, 1)
    launch = LaunchConfig(_make_transposing_kernel_spec(target), grid, _TRANSPOSING_THREADS, integers)
    if amax_launches:
        launches = amax_launches.launches[0], _add_common_integers(problem, launch, Pass.REDUCED_SCALE)
        return amax_launches._replace(launches=launches)
    if partial_count <= max_cluster_size:
        return _add_passes(problem, launch._replace(cluster=(int(partial_count), 1, 1)), 0)
    return _add_passes(problem, launch, groups * rows * partial_count)


def _add_passes(problem: QuantizeProblem, launch: LaunchConfig, partial_amax_count: int) -> QuantizeLaunches:
    """A dynamic scale takes two launches if several workgroups contribute to it through the workspace."""
    if problem.fixed is not None:
        return QuantizeLaunches((_add_common_integers(problem, launch, Pass.STATIC_SCALE),), 0)
    passes = (Pass.PARTIAL_AMAX, Pass.REDUCED_SCALE) if partial_amax_count else (Pass.DYNAMIC_SCALE,)
    launches = tuple(_add_common_integers(problem, launch, pass_kind) for pass_kind in passes)
    return QuantizeLaunches(launches, FLOAT_BYTES["float32"] * partial_amax_count)


def _add_common_integers(problem: QuantizeProblem, launch: LaunchConfig, pass_kind: Pass) -> LaunchConfig:
    fixed_layout = problem.fixed or BROADCAST
    integers = CommonIntegers(
        groups=problem.groups,
        rows=problem.rows,
        k=problem.k,
        x_row_stride=problem.x.row_stride,
        x_column_stride=problem.x.column_stride,
        x_group_stride=problem.x.group_stride,
        fixed_row_stride=fixed_layout.row_stride,
        fixed_column_stride=fixed_layout.column_stride,
        fixed_group_stride=fixed_layout.group_stride,
        input_scale_type=FLOAT_CODES[problem.input_scale_dtype],
        per_tensor=problem.per == "tensor",
        limit=problem.limit,
        non_native_format=problem.fp8 != get_target(launch.kernel.target).fp8,
        pass_kind=pass_kind,
    )
    return launch._replace(integers=(*integers, *launch.integers))


def _check_index_range(problem: QuantizeProblem, thread_count: int, region_size: int) -> None:
    if thread_count >= 2**32 or region_size > 2**30:
        raise ValueError(
            f"a {problem.groups * problem.rows:,}×{problem.k:,} tensor exceeds the range of the quantizer's "
            "32-bit indices; split the tensor"
        )


def _partition_into_regions(problem: QuantizeProblem) -> _Regions:
    height = SCALE_BLOCK if problem.per == "block" else 1
    width = problem.k if problem.per == "row" else SCALE_BLOCK
    if problem.per == "tensor":
        min_area = _MIN_THREADS * _VECTORS_PER_THREAD * VECTOR_SIZE
        area = max(min_area, problem.rows * problem.k * 2 // _MAX_PARTIAL_AMAX_COUNT)
        width = min(problem.k, area)
        height = max(1, area // (VECTOR_SIZE << _ceil_log2(ceil_div(width, VECTOR_SIZE))))
    width_shift = _ceil_log2(ceil_div(width, VECTOR_SIZE))
    count_m, count_k = ceil_div(problem.rows, height), ceil_div(problem.k, VECTOR_SIZE << width_shift)
    return _Regions(height, width_shift, count_m, count_k, problem.groups * count_m * count_k)


def _can_load_vectors(problem: QuantizeProblem) -> bool:
    x, element_bytes = problem.x, FLOAT_BYTES[problem.x_dtype]
    byte_offsets = (x.row_stride * element_bytes, x.group_stride * element_bytes, x.alignment)
    rows_are_aligned = all(offset % VECTOR_BYTES == 0 for offset in byte_offsets)
    return x.column_stride == 1 and problem.k % VECTOR_SIZE == 0 and rows_are_aligned


def _make_kernel_spec(target: str, x_dtype: str, threads: int) -> KernelSpec:
    constants = {
        "X_TYPE": FLOAT_CODES[x_dtype],
        "THREADS": threads,
        "VECTORS_PER_THREAD": _VECTORS_PER_THREAD,
        "NATIVE_FNUZ": not get_target(target).uses_ocp_fp8,
    }
    return KernelSpec(target, f"quantize_{x_dtype}_{threads}", "quantize.cpp", tuple(constants.items()))


def _make_transposing_kernel_spec(target: str) -> KernelSpec:
    constants = {"THREADS": _TRANSPOSING_THREADS, "NATIVE_FNUZ": not get_target(target).uses_ocp_fp8}
    return KernelSpec(target, "quantize_transposed", "quantize_transposed.cpp", tuple(constants.items()))


def _ceil_log2(value: int) -> int:
    return (value - 1).bit_length()
