"""The estimated time of one projection of a MoE layer, for random routing.

The constants are fitted to an H100 and an H200, so that the lowest estimate is usually the fastest instance.
"""

from math import ceil

from jitgemm.backends.hopper.moe_tiles import MoeTile
from jitgemm.backends.hopper.tiles import BLOCK_K
from jitgemm.problem.gemm import ceil_div, round_up
from jitgemm.problem.moe import MoeProblem, Projection
from jitgemm.problem.moe_launches import fits_fp32_gate_up

_DRAM_BYTES_PER_MICROSECOND = 3.7e6
_OUTPUT_TRAFFIC_FACTOR = 2.0  # the output is written and then read
_TAIL_FRACTION = 0.086  # of the time that an SM's share of DRAM bandwidth takes for one tile
_SECOND_WARPGROUP_FRACTION = 0.095  # of a K block's time, saved if a tile has at most 64 rows
_SMOOTH_MAX_EXPONENT = 3.14
_ROUTE_MICROSECONDS = 1.8
_ACTIVATE_MICROSECONDS = 0.56
_ACTIVATE_SPLIT_MICROSECONDS = 0.07  # per K split that the activation sums
_COMBINE_BATCH_MICROSECONDS = 0.7  # per batch of loads in the combine kernel


def estimate_microseconds(
    tile: MoeTile, k_per_split: int, problem: MoeProblem, projection: Projection, compute_units: int
) -> float:
    (n, k), row_count = problem.get_weight_shape(projection), problem.estimate_rows()
    split_count, tile_k = ceil_div(k, k_per_split), round_up(min(k, k_per_split), tile.k)
    if tile.is_unsorted:
        row_tiles = weight_count = max(1, row_count)
    else:
        row_tiles, weight_count = max(1, problem.estimate_row_tiles(tile.m)), max(1, problem.estimate_active_experts())

    k_block_time = tile.k_block_microseconds
    if not tile.swapped:
        k_block_time *= 1 - _SECOND_WARPGROUP_FRACTION * min(1, 2 - problem.estimate_row_tiles(64) / row_tiles)
    waves = row_tiles * ceil_div(n, tile.n) * split_count / compute_units
    waves = ceil(waves) if tile.is_unsorted or waves <= 1 else max(2, waves + 0.5)
    sm_time = waves * (tile_k / BLOCK_K * k_block_time + tile.overhead_microseconds)

    is_down = projection is Projection.DOWN
    is_bfloat16 = split_count == 1 and (is_down or not fits_fp32_gate_up(problem))
    output_bytes = row_count * n * (0.5 if tile.fuses_activation else 2 if is_bfloat16 else 4 * split_count)
    tail_bytes = _TAIL_FRACTION * compute_units * tile.n * tile_k
    dram_time = (
        weight_count * n * k + _OUTPUT_TRAFFIC_FACTOR * output_bytes + tail_bytes
    ) / _DRAM_BYTES_PER_MICROSECOND

    gemm_time = (sm_time**_SMOOTH_MAX_EXPONENT + dram_time**_SMOOTH_MAX_EXPONENT) ** (1 / _SMOOTH_MAX_EXPONENT)
    if is_down:
        other_kernels_time = (
            ceil_div(problem.top_k * split_count, 10 if is_bfloat16 else 8) * _COMBINE_BATCH_MICROSECONDS
        )
    else:
        other_kernels_time = split_count * _ACTIVATE_SPLIT_MICROSECONDS
    if not (is_down or tile.is_unsorted):
        other_kernels_time += _ROUTE_MICROSECONDS + (0 if tile.fuses_activation else _ACTIVATE_MICROSECONDS)
    return gemm_time + other_kernels_time
