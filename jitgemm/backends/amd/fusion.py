"""The kernels that quantize x themselves, in kernel_src/amd/ck_fused_kernel.h, and when they are worth using."""

from functools import cache
from typing import NamedTuple

from jitgemm.backends.amd.tiles import TILES, WAVE_SIZE, Tile
from jitgemm.problem.gemm import GemmProblem, ceil_div
from jitgemm.problem.kernel import KernelSpec
from jitgemm.targets import GpuSpec, get_target

FUSED_TILES = frozenset(tiles[0] for tiles in TILES.values())  # the smallest of each scale format and weight layout
QUANTIZER_WAVES = 4  # one per SIMD
QUANTIZER_THREADS = QUANTIZER_WAVES * WAVE_SIZE
K_PER_WAVE = 8 * WAVE_SIZE  # one vector per lane
BATCH_VECTORS = 8  # that a lane loads at once
MAX_EXTRA_STATIC_BYTES = 4096  # what padding or the epilogue's staging adds to `Tile.shared_bytes`

# A SIMD issues an instruction of a wave every four cycles, so at 2.1 GHz this many take 1.9 µs. That is less than the
# launch latency in cost_model.py, which the separate quantizer costs before it does any work.
MAX_EXTRA_INSTRUCTIONS = 1000


class QuantizerCounts(NamedTuple):
    """The instructions that fusion adds to a wave, fitted to emulator traces with dynamic scales."""

    per_launch: int
    per_k_tile: int
    per_batch: int
    per_amax_vector: int  # a row's scale takes a separate pass over all of K
    per_vector: int


QUANTIZER_COUNTS = {
    "ck_row": QuantizerCounts(per_launch=130, per_k_tile=0, per_batch=170, per_amax_vector=17, per_vector=70),
    "ck_block": QuantizerCounts(per_launch=130, per_k_tile=12, per_batch=30, per_amax_vector=0, per_vector=140),
}


@cache
def get_fused_kernel(tile: Tile, target: str) -> KernelSpec:
    kernel = tile.get_kernel(target)
    constants = {"QUANTIZER_THREADS": QUANTIZER_THREADS, "NATIVE_FNUZ": int(not get_target(target).uses_ocp_fp8)}
    return KernelSpec(
        target, f"{kernel.name}_fused", f"amd/{tile.prefix}_fused.hip", (*kernel.constants, *constants.items())
    )


def count_quantized_x_bytes(row_count: int, k_per_split: int) -> int:
    """Return the dynamic LDS size of `struct QuantizedX` in kernel_src/amd/fused_quantizer.h."""
    return row_count * (k_per_split + k_per_split // 16 + 32)


def count_shared_bytes(tile: Tile, row_count: int, k_per_split: int) -> int:
    """Return an upper bound on a workgroup's LDS size."""
    return tile.shared_bytes + MAX_EXTRA_STATIC_BYTES + count_quantized_x_bytes(row_count, k_per_split)


def estimate_extra_instructions(tile: Tile, row_count: int, k: int, k_per_split: int) -> int:
    """Return how many more instructions a wave of the fused kernel executes than one of `tile`'s ordinary kernel."""
    counts = QUANTIZER_COUNTS[tile.family]
    k_step = K_PER_WAVE * max(QUANTIZER_WAVES // row_count, 1)
    amax_vector_count, vector_count = ceil_div(k, k_step), ceil_div(k_per_split, k_step)
    per_row = ceil_div(vector_count, BATCH_VECTORS) * counts.per_batch
    per_row += amax_vector_count * counts.per_amax_vector + vector_count * counts.per_vector
    return (
        counts.per_launch + k_per_split // tile.k * counts.per_k_tile + ceil_div(row_count, QUANTIZER_WAVES) * per_row
    )


def is_fusion_faster(tile: Tile, problem: GemmProblem, k_per_split: int, gpu_spec: GpuSpec) -> bool:
    """Every workgroup repeats the quantization, so its cost grows with the workgroups that share a compute unit."""
    workgroup_count = ceil_div(problem.n, tile.n) * ceil_div(problem.k, k_per_split)
    workgroups_per_unit = ceil_div(workgroup_count, gpu_spec.compute_units)
    shared_limit = get_target(gpu_spec.target).shared_bytes_per_compute_unit
    occupancy = min(workgroups_per_unit, shared_limit // tile.shared_bytes)
    if occupancy * count_shared_bytes(tile, problem.m, k_per_split) > shared_limit:
        return False  # fewer resident workgroups would hide less memory latency
    extra_instructions = estimate_extra_instructions(tile, problem.m, problem.k, k_per_split)
    return workgroups_per_unit * extra_instructions <= MAX_EXTRA_INSTRUCTIONS
