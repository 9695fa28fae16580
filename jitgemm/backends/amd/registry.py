"""The AMD instance registry: candidate instances for a problem, and the operand layouts that they can read."""

from collections.abc import Sequence
from functools import cache

from jitgemm.backends.amd.fusion import FUSED_TILES, get_fused_kernel
from jitgemm.backends.amd.instance import Instance, get_split_k_reduce_kernel
from jitgemm.backends.amd.tiles import FALLBACK_TILE, PRESHUFFLED_FALLBACK_TILE, TILES
from jitgemm.problem.gemm import VECTOR_BYTES, GemmProblem, Layout, ScaleFormat, ceil_div
from jitgemm.problem.kernel import KernelSpec

LOAD_ALIGNMENT = 4  # in bytes; the hardware's requirement for a 16-byte load
MAX_ROW_STRIDE = 2**23  # a tile of 256 rows is addressed with 31-bit offsets
MAX_SCALE_ROW_STRIDE = 2**22  # the same limit, for the fp32 block scales of 128 rows

SPLITS = (2, 4, 8)
SPLIT_MAX_OUTPUTS = 2**19  # above this many output elements, unsplit tiles occupy all compute units
SPLIT_MIN_K = 1024  # per split; a smaller K does not amortize the reduce launch
MEDIUM_TILE_SIZE = 64  # tiles with this M are candidates at every M
LARGE_M = 2048  # at or above this M, smaller tiles are not candidates


def find_required_copies(problem: GemmProblem) -> dict[str, str]:
    """Map each operand that must be copied to the reason. The bias, `out` and w_scale are never copied."""
    reasons = {"x": _get_copy_reason(problem.x, problem.k)}
    if not problem.w.is_preshuffled:  # which is padded and aligned
        reasons["w"] = _get_copy_reason(problem.w, problem.k)
    if problem.scale_format is ScaleFormat.BLOCK and problem.x_scale.layout.row_stride > MAX_SCALE_ROW_STRIDE:
        reasons["x_scale"] = f"its row stride exceeds {MAX_SCALE_ROW_STRIDE:,} elements"
    return {operand: reason for operand, reason in reasons.items() if reason}


def list_candidate_instances(problem: GemmProblem, target: str) -> Sequence[Instance]:
    is_grouped = problem.mode == "grouped"
    row_count = ceil_div(problem.m, problem.groups) if is_grouped else problem.m
    is_splittable = not is_grouped and problem.groups * problem.m * problem.n <= SPLIT_MAX_OUTPUTS
    max_splits = min(problem.k // SPLIT_MIN_K, SPLITS[-1]) if is_splittable else 1
    rounded_row_count = min(1 << (row_count - 1).bit_length(), LARGE_M)
    return _list_instances_for_rows(
        target, problem.scale_format, problem.w.is_preshuffled, rounded_row_count, max_splits
    )


def get_fallback_instance(problem: GemmProblem, target: str) -> Instance:
    return Instance(target, PRESHUFFLED_FALLBACK_TILE if problem.w.is_preshuffled else FALLBACK_TILE)


def list_instances(target: str, scale_format: ScaleFormat, is_preshuffled: bool = False) -> list[Instance]:
    row_counts = (2**power for power in range(LARGE_M.bit_length()))
    candidates = (
        _list_instances_for_rows(target, scale_format, is_preshuffled, row_count, SPLITS[-1])
        for row_count in row_counts
    )
    return list(dict.fromkeys(instance for instances in candidates for instance in instances))


def list_kernels(target: str, scale_format: ScaleFormat, is_preshuffled: bool = False) -> tuple[KernelSpec, ...]:
    tiles = TILES[scale_format, is_preshuffled]
    return (
        *(tile.get_kernel(target) for tile in tiles),
        *(get_fused_kernel(tile, target) for tile in tiles if tile in FUSED_TILES),
        get_split_k_reduce_kernel(target),
    )


@cache
def _list_instances_for_rows(
    target: str, scale_format: ScaleFormat, is_preshuffled: bool, row_count: int, max_splits: int
) -> tuple[Instance, ...]:
    min_tile_m = MEDIUM_TILE_SIZE if row_count == LARGE_M else 0
    family = TILES[scale_format, is_preshuffled]
    tiles = [tile for tile in family if min_tile_m <= tile.m <= max(row_count, MEDIUM_TILE_SIZE)]
    # If a large tile leaves compute units idle, a smaller tile is faster than split-K.
    splittable_tiles = [tile for tile in tiles if tile.n <= MEDIUM_TILE_SIZE and tile.m <= max(row_count, family[0].m)]
    return (
        *(Instance(target, tile) for tile in tiles),
        *(Instance(target, tile, splits) for tile in splittable_tiles for splits in SPLITS if splits <= max_splits),
    )


def _get_copy_reason(layout: Layout, k: int) -> str | None:
    if k % VECTOR_BYTES:
        return f"K = {k} is not a multiple of {VECTOR_BYTES}, the vector load size in bytes"
    if layout.column_stride != 1:
        return "it is not contiguous along K"
    if (layout.alignment | layout.row_stride | layout.group_stride) % LOAD_ALIGNMENT:
        return f"its rows are not {LOAD_ALIGNMENT}-byte aligned"
    if layout.row_stride > MAX_ROW_STRIDE:
        return f"its row stride exceeds {MAX_ROW_STRIDE:,} bytes"
    return None
