"""Building the grid, cluster dimensions, integers and tensor maps of a Hopper launch."""

from jitgemm.backends.hopper.arguments import (
    EVICT_FIRST,
    EVICT_NORMAL,
    UNUSED_MAP,
    HopperIntegers,
    HopperTensorMaps,
    OperandMaps,
    StoreMode,
)
from jitgemm.backends.hopper.schedule import L2_RESIDENT_X_BYTES, Schedule
from jitgemm.backends.hopper.tiles import BLOCK_K
from jitgemm.problem.arguments import GemmOperands, flatten_integers, make_gemm_arguments
from jitgemm.problem.gemm import FLOAT_BYTES, GemmProblem, ceil_div, round_up
from jitgemm.problem.kernel import LaunchConfig, TensorMap

# Of w, per CTA. A longer prefetch delays the first loads, and in a fused kernel also those of x.
_PREFETCH_BYTES, _FUSED_PREFETCH_BYTES = 32 << 10, 16 << 10
_MAX_CACHED_OUTPUT_BYTES = 80 << 20  # up to this size, evict-first saves no time and the next layer may hit in L2
_UNUSED_MAPS = OperandMaps(UNUSED_MAP, UNUSED_MAP)


def build_launch_config(schedule: Schedule, problem: GemmProblem, compute_units: int) -> LaunchConfig:
    if problem.is_masked:  # most matrices end within their first tile, where a second CTA along M would be idle
        schedule = schedule._replace(cluster_m=1)
    tile, store_mode = schedule.shape, _select_store_mode(schedule, problem)
    is_grouped, is_fused = problem.mode == "grouped", bool(problem.quantization)
    batch_count = problem.groups if problem.mode == "batched" else 1
    tile_columns = schedule.select_tile_columns(problem, compute_units)
    # Each CTA of a multicast group loads one slice of the shared operand.
    x_slice_rows, w_slice_rows = tile.m // schedule.cluster_n, tile_columns // schedule.cluster_m
    # Group sizes are known only on the device, so a grouped GEMM's edge box is half a slice, used if the rows fit.
    x_edge_rows = x_slice_rows // 2 if is_grouped or problem.is_masked else problem.m % x_slice_rows
    w_edge_rows = problem.n % w_slice_rows
    out_box_rows = tile.store_box_rows if store_mode is StoreMode.STORE_TMA else 0
    tensor_maps = HopperTensorMaps(
        x_maps=_UNUSED_MAPS if is_fused else _make_operand_maps(problem, "x", problem.m, x_slice_rows, x_edge_rows),
        w_maps=_make_operand_maps(problem, "w", problem.n, w_slice_rows, w_edge_rows),
        out_map=_make_tensor_map(problem, "out", problem.m, out_box_rows, tile_columns, tile.store_box_columns),
    )
    cluster_count = _count_clusters(schedule, problem, compute_units)
    cluster_tiles_n = schedule.count_cluster_tiles_n(problem, compute_units)
    raster_height = _compute_raster_height(schedule, problem)
    # The 16-bit reciprocal divides exactly for indices below 256.
    is_first_wave_in_band = problem.mode == "dense" and cluster_count <= min(256, raster_height * cluster_tiles_n)
    integers = HopperIntegers(
        gemm=make_gemm_arguments(problem),
        cluster_m=schedule.cluster_m,
        tile_columns=tile_columns,
        cluster_tiles_n=cluster_tiles_n,
        raster_height=raster_height,
        raster_reciprocal=ceil_div(1 << 16, raster_height) if is_first_wave_in_band else 0,
        k_tiles_per_split=ceil_div(problem.k, tile.k * schedule.splits),
        x_edge_rows=x_edge_rows,
        w_edge_rows=w_edge_rows,
        prefetch_k=(_FUSED_PREFETCH_BYTES if is_fused else _PREFETCH_BYTES) // w_slice_rows // BLOCK_K * BLOCK_K,
        w_cache_policy=EVICT_FIRST if problem.m <= (48 * problem.groups if is_grouped else 512) else EVICT_NORMAL,
        out_is_streamed=2 * problem.m * problem.n * batch_count > _MAX_CACHED_OUTPUT_BYTES,
        store_mode=store_mode,
        # Stores are delayed only if the next tile's mainloop takes longer than they do.
        store_delay_ns=300 if problem.k * tile.store_box_columns >= 1024 * 64 else 0,
        quantization=problem.quantization,
        quantizer_row_shift=(problem.m - 1).bit_length() if is_fused else 0,
        quantized_x_pitch=round_up(problem.m, 8) * BLOCK_K if is_fused else 0,
    )
    grid_x = cluster_count * schedule.cluster_m
    cluster_x = 2 if schedule.launches_cta_pairs(problem) and grid_x % 2 == 0 else schedule.cluster_m
    return LaunchConfig(
        tile.get_kernel(problem.scale_format, is_fused),
        grid=(grid_x, schedule.cluster_n, schedule.splits),
        threads=tile.count_threads(is_fused),
        integers=flatten_integers(integers),
        shared_bytes=tile.compute_shared_bytes(problem.scale_format, is_fused),
        cluster=(cluster_x, schedule.cluster_n, schedule.splits),
        tensor_maps=tensor_maps.flatten_maps(),
    )


def _select_store_mode(schedule: Schedule, problem: GemmProblem) -> StoreMode:
    tile, out, element_bytes = schedule.shape, problem.out, FLOAT_BYTES[problem.out_dtype]

    def is_aligned_to(element_count: int) -> bool:
        offsets = (problem.n, out.row_stride, out.group_stride, out.alignment // element_bytes)
        return out.column_stride == 1 and all(offset % element_count == 0 for offset in offsets)

    has_group_sizes = problem.mode == "grouped" or problem.is_masked
    supports_tma = tile.has_tma_epilogue and schedule.splits == 1 and not (tile.swapped and has_group_sizes)
    if supports_tma and element_bytes == 2 and is_aligned_to(8):
        return StoreMode.STORE_TMA
    return StoreMode.STORE_PAIR if is_aligned_to(2) else StoreMode.STORE_SCALAR


def _count_clusters(schedule: Schedule, problem: GemmProblem, compute_units: int) -> int:
    cluster_tile_count = schedule.count_max_cluster_tiles(problem, compute_units)
    if schedule.splits > 1:
        return cluster_tile_count  # a split-K cluster computes exactly one tile
    resident_clusters = schedule.count_resident_clusters(compute_units)
    if problem.mode == "grouped":
        return min(cluster_tile_count, resident_clusters)
    wave_count = ceil_div(cluster_tile_count, resident_clusters)
    min_clusters = ceil_div(cluster_tile_count, wave_count)
    if schedule.launches_cta_pairs(problem):
        return min(cluster_tile_count, resident_clusters, round_up(min_clusters, 2))
    return min_clusters


def _compute_raster_height(schedule: Schedule, problem: GemmProblem) -> int:
    cluster_tiles_m = schedule.count_cluster_tiles_m(problem)
    max_height = max(1024, L2_RESIDENT_X_BYTES // problem.k) // (schedule.shape.m * schedule.cluster_m)
    return ceil_div(cluster_tiles_m, ceil_div(cluster_tiles_m, max_height))


def _make_operand_maps(problem: GemmProblem, operand: str, rows: int, slice_rows: int, edge_rows: int) -> OperandMaps:
    return OperandMaps(
        interior=_make_tensor_map(problem, operand, rows, slice_rows if rows > edge_rows else 0),
        edge=_make_tensor_map(problem, operand, rows, edge_rows),
    )


def _make_tensor_map(
    problem: GemmProblem, operand: str, rows: int, box_rows: int, box_columns: int = BLOCK_K, pitch: int = BLOCK_K
) -> TensorMap:
    """`pitch` is the box's row stride in shared memory, in elements: the swizzle width, even if rows are shorter."""
    if not box_rows:
        return UNUSED_MAP
    layout = getattr(problem, operand)
    element_bytes, columns = (2, problem.n) if operand == "out" else (1, problem.k)
    return TensorMap(
        GemmOperands._fields.index(operand),
        element_bytes,
        shape=(columns, rows, problem.groups if layout.group_stride else 1),  # at stride 0, the kernel uses group 0
        strides=(layout.row_stride * element_bytes, layout.group_stride * element_bytes),
        box=(min(box_columns, pitch), box_rows, 1),
        swizzle_bytes=pitch * element_bytes,
    )
