"""Estimates a kernel's run time, to rank tiles. scripts/fit_amd_costs.py fits the rates and scores the ranking."""

import math
from typing import NamedTuple

from jitgemm.backends.amd.tiles import Tile
from jitgemm.problem.gemm import GemmProblem, ceil_div, round_up
from jitgemm.targets import get_target


class Rates(NamedTuple):
    """Times are in microseconds. Rates are per compute unit, except `memory_bytes`."""

    multiply_adds: float  # per microsecond
    load_bytes: float  # per microsecond, from L2
    store_values: float  # per microsecond
    memory_bytes: float  # per microsecond, for the entire GPU
    step_latency: float  # per K tile, unless another workgroup on the compute unit hides it
    tile_latency: float  # from a workgroup's start to its first MFMA
    launch_latency: float
    idle_fraction: float  # the fraction of a partial last wave's idle time that adds to the run time


RATES = {  # by target and `Tile.prefix`
    ("gfx942", "ck_block"): Rates(1.9e6, 3.8e4, 6.9e3, 3.1e6, 0.21, 0.18, 2.5, 0.61),
    ("gfx942", "ck_block_preshuffled"): Rates(2.7e6, 1.2e5, 3.2e4, 3.9e6, 0.26, 0.47, 3.6, 0.86),
    ("gfx942", "ck_row"): Rates(2.7e6, 5.5e4, 9.9e3, 2.6e6, 0.18, 2.1, 3.1, 0.68),
    ("gfx942", "ck_row_preshuffled"): Rates(2.7e6, 1.1e5, 8.9e3, 4.7e6, 0.2, 0.3, 3.8, 0.54),
    ("gfx950", "ck_block"): Rates(7.8e6, 7.1e4, 5.2e3, 4.2e6, 0.37, 0.16, 2.5, 0.59),
    ("gfx950", "ck_block_preshuffled"): Rates(8.8e6, 1.1e5, 6.7e3, 4.2e6, 0.36, 0.084, 2.3, 0.62),
    ("gfx950", "ck_row"): Rates(4.4e6, 8.6e4, 8.8e3, 5.5e6, 0.15, 0.65, 3, 0.62),
    ("gfx950", "ck_row_preshuffled"): Rates(7.5e6, 1.2e5, 5e3, 5.4e6, 0.33, 0.99, 1.4, 0.71),
}
# The measured time over the rates' estimate, for the tiles where they differ.
TILE_FACTORS = {
    "gfx942": {
        "ck_block_16x64x256": 0.96,
        "ck_block_32x64x256": 1.06,
        "ck_block_64x128x128": 1.03,
        "ck_block_64x64x256": 0.95,
        "ck_block_preshuffled_64x256x128": 0.97,
        "ck_block_preshuffled_64x64x256": 1.04,
    },
    "gfx950": {
        "ck_block_64x128x128": 0.95,
        "ck_block_preshuffled_64x128x128": 0.95,
        "ck_row_256x160x128": 0.96,
        "ck_row_preshuffled_64x64x256": 0.97,
    },
}
REDUCE_LAUNCH_MICROSECONDS = 4.0  # includes the host time of the launch and of allocating the workspace


class CostModel:
    """The cost of one tile. Terms that depend only on the tile are precomputed, because planning evaluates it often."""

    def __init__(self, tile: Tile, target: str, rates: Rates, tile_factor: float = 1.0) -> None:
        self._tile, self._rates, self._tile_factor = tile, rates, tile_factor
        tile_bytes = (tile.m + tile.n) * tile.k
        self._k_tile_time = math.hypot(tile.m * tile.n * tile.k / rates.multiply_adds, tile_bytes / rates.load_bytes)
        self._store_time = tile.m * tile.n / rates.store_values
        shared_bytes = get_target(target).shared_bytes_per_compute_unit
        # With at most 16 accumulators per lane, a wave needs fewer registers than the compiler is allowed.
        waves_per_simd = 3 if tile.m * tile.n <= 16 * tile.threads else tile.waves_per_simd
        self._max_occupancy = min(shared_bytes // tile.shared_bytes, waves_per_simd * 256 // tile.threads)

    def estimate_microseconds(self, problem: GemmProblem, compute_units: int, splits: int) -> float:
        tile, rates, m, n, k = self._tile, self._rates, problem.m, problem.n, problem.k
        if problem.mode == "grouped":
            # Group sizes are unknown here: assume a uniform distribution, with each group ending in a half-filled tile.
            row_count, weight_count = m, min(problem.groups, m)
            row_tiles = max(weight_count, m / tile.m + weight_count / 2)
        else:
            row_count, weight_count = m * problem.groups, problem.groups
            row_tiles = ceil_div(m, tile.m) * weight_count

        # Workgroups per compute unit.
        mean_workgroups = row_tiles * ceil_div(n, tile.n) * splits / compute_units
        max_workgroups = math.ceil(mean_workgroups)
        wave_count = (
            1.0 if mean_workgroups <= 1 else mean_workgroups + (max_workgroups - mean_workgroups) * rates.idle_fraction
        )
        k_tile_count = round_up(ceil_div(k, tile.k * splits), 2 if tile.is_preshuffled else 1)  # its loop takes pairs
        occupancy = min(max_workgroups, self._max_occupancy)
        stall_time = (k_tile_count * rates.step_latency + rates.tile_latency) / occupancy
        compute_time = wave_count * (k_tile_count * self._k_tile_time + self._store_time + stall_time)

        # Each partial sum is written and read again as fp32.
        traffic_bytes = (row_count + weight_count * n) * k + row_count * n * (2 if splits == 1 else 2 + 8 * splits)
        # Compute and memory traffic overlap only partially, so take their 3-norm instead of their maximum.
        kernel_time = (compute_time**3 + (traffic_bytes / rates.memory_bytes) ** 3) ** (1 / 3)
        return self._tile_factor * (rates.launch_latency + kernel_time) + (
            REDUCE_LAUNCH_MICROSECONDS if splits > 1 else 0.0
        )
