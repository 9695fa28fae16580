"""The Hopper instances, the candidates among them for a problem, and the operands that TMA cannot read."""

from collections.abc import Iterator, Sequence

from jitgemm.backends.hopper.instance import Instance
from jitgemm.backends.hopper.schedule import H100_SM_COUNT
from jitgemm.backends.hopper.tiles import BLOCK_K, TILES, Tile
from jitgemm.problem.gemm import VECTOR_BYTES, GemmProblem, Layout, ScaleFormat, ceil_div, round_up
from jitgemm.problem.kernel import KernelSpec

_MAX_PADDING_ROWS = 32  # with more padding, a tile with a smaller M fits


def _build_instances(tile: Tile) -> tuple[Instance, ...]:
    cluster_shapes = []
    if tile.has_tma_epilogue:
        cluster_shapes = [(2, 1), (1, 2), (2, 2), *([(1, 4)] if tile.n <= 128 and not tile.swapped else [])]
    split_counts = (2, 3, 4, 6, 8) if tile.splittable else ()
    split_instances = tuple(Instance(tile, splits=split_count) for split_count in split_counts)
    if any(other[:3] == tile[:3] and other.splittable < tile.splittable for other in TILES):
        return split_instances  # the same shape without the partials' buffer has more stages
    return Instance(tile), *(Instance(tile, *cluster_shape) for cluster_shape in cluster_shapes), *split_instances


_INSTANCES_BY_TILE = {tile: _build_instances(tile) for tile in TILES}
INSTANCES = tuple(instance for instances in _INSTANCES_BY_TILE.values() for instance in instances)


def find_required_copies(problem: GemmProblem) -> dict[str, str]:
    reasons = {name: _get_copy_reason(name, getattr(problem, name)) for name in ("x", "w")}
    return {name: reason for name, reason in reasons.items() if reason}


def list_candidate_instances(problem: GemmProblem, target: str) -> Sequence[Instance]:
    return list(_iterate_candidates(problem))


def get_fallback_instance(problem: GemmProblem, target: str) -> None:
    """Hopper needs no fallback kernel, because each kernel compiles in about a second."""


def list_instances(target: str, scale_format: ScaleFormat) -> Sequence[Instance]:
    return [instance for instance in INSTANCES if instance.shape.supports_scale_format(scale_format)]


def list_kernels(target: str, scale_format: ScaleFormat) -> tuple[KernelSpec, ...]:
    return (
        *(tile.get_kernel(scale_format) for tile in TILES if tile.supports_scale_format(scale_format)),
        *(tile.get_kernel(scale_format, is_fused=True) for tile in TILES if tile.has_fused_kernel),
    )


def _iterate_candidates(problem: GemmProblem) -> Iterator[Instance]:
    is_grouped = problem.mode == "grouped"
    rows_per_group = ceil_div(problem.m, problem.groups) if is_grouped else problem.m
    large_group_rows = rows_per_group + 1 if is_grouped else rows_per_group  # some groups exceed the mean
    for tile, instances in _INSTANCES_BY_TILE.items():
        if not _is_candidate_tile(tile, problem, rows_per_group):
            continue
        tile_area, tiles_m = tile.m * tile.n, ceil_div(large_group_rows, tile.m)
        tile_count = problem.groups * tiles_m * ceil_div(problem.n, tile.n)
        max_waves = 2 if tile.has_tma_epilogue else 1
        is_too_small = tiles_m > 1 and tile_area < 128 * 128 and tile_count > max_waves * H100_SM_COUNT
        is_too_large = tile_area > 64 * 64 and not tile.splittable and tile_count < H100_SM_COUNT // 4
        if is_too_small or is_too_large:
            continue
        for instance in instances:
            if instance.splits > 1:
                fits_one_wave = tile_count * instance.splits <= H100_SM_COUNT
                if not is_grouped and fits_one_wave and problem.k >= 256 * instance.splits:
                    yield instance
            elif _is_candidate_cluster(instance, problem, tile_count, tiles_m):
                yield instance


def _is_candidate_tile(tile: Tile, problem: GemmProblem, rows_per_group: int) -> bool:
    if not tile.has_tma_epilogue:
        if problem.mode == "grouped":
            return problem.m <= tile.m and tile.n == 64  # the total M, because all rows may belong to one group
        # Up to 16 rows, split-K is as fast as a narrow tile, and has a fused kernel.
        return tile.n == 64 or problem.m > 16 or problem.batch_invariant
    if not tile.supports_scale_format(ScaleFormat.BLOCK):  # for an M that a multiple of 128 would pad heavily
        return (
            tile.m - _MAX_PADDING_ROWS < problem.m
            and problem.mode != "grouped"
            and problem.scale_format is ScaleFormat.ROW
        )
    if round_up(problem.k, BLOCK_K) == tile.k and tile.m <= 128:
        return True  # with a single K tile, the time depends mainly on the tile count
    return tile.m < 64 + 2 * rows_per_group and (problem.m > 32 or tile.n == 64)


def _is_candidate_cluster(instance: Instance, problem: GemmProblem, tile_count: int, tiles_m: int) -> bool:
    if instance.cluster_m > tiles_m:
        return False
    if (instance.cluster_m, instance.cluster_n) == (1, 2) and 2 <= tiles_m <= 4 and problem.mode != "grouped":
        return False  # about 5% slower than independent CTAs, which are launched in pairs that read the same w
    has_multiple_cluster_rows = (instance.cluster_n == 2 and tiles_m > 1) or (instance.cluster_m == 2 and tiles_m > 2)
    if has_multiple_cluster_rows and instance.tile[:2] == (128, 64) and problem.m <= problem.n:
        return False  # up to 20% slower than without multicast
    return instance.cluster_size <= 2 or 64 < tile_count <= 4 * H100_SM_COUNT


def _get_copy_reason(name: str, layout: Layout) -> str | None:
    """Return why TMA cannot read the FP8 operand `name`, or None if it can."""
    if layout.column_stride != 1:
        return f"TMA requires K to be contiguous, but {name}'s stride along K is {layout.column_stride}"
    byte_counts = {
        "row stride": layout.row_stride,
        "group stride": layout.group_stride,
        "address alignment": layout.alignment,
    }
    for description, byte_count in byte_counts.items():
        if byte_count % VECTOR_BYTES:
            return f"TMA requires {VECTOR_BYTES}-byte alignment, but {name}'s {description} is {byte_count}"
    return None
