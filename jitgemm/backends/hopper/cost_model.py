"""The estimated time of a schedule: a smooth maximum of the SM, L2 and DRAM times, plus launch latency.

The constants are fitted to H100 and H200 timings with another library's kernel between calls, so that the lowest
estimate is usually the fastest schedule. They are not data sheet values. The planner calls this for every candidate,
so the arithmetic is inlined in one function.
"""

from math import ceil, exp, sqrt

from jitgemm.backends.hopper.schedule import L2_RESIDENT_X_BYTES, Schedule
from jitgemm.backends.hopper.tiles import BLOCK_K
from jitgemm.problem.gemm import GemmProblem

_CYCLES_PER_MICROSECOND = 1800
_DRAM_BYTES_PER_MICROSECOND = 3.9e6  # between an H100's and an H200's
_L2_BYTES_PER_MICROSECOND = 11.9e6
_THROTTLING_MICROSECONDS_PER_FMA = 0.26e-9  # the clock frequency drops as tensor core power rises
_CYCLES_PER_LOADED_ROW = 1.3
_X_MULTICAST_PENALTY = 1.02  # relative to multicasting w, which is loaded from DRAM
_WIDE_TILE_DRAM_PENALTY = 1.03  # relative to a tile of 64 columns
_CTA_PAIR_W_FACTOR = 0.32  # adjacent SMs that read the same w cost L2 less than distant ones
_NORM_ORDER = 4  # the maximum is a p-norm, because limits that are nearly equal also delay each other


def estimate_microseconds(schedule: Schedule, problem: GemmProblem, compute_units: int) -> float:
    tile, cluster_m, cluster_n, splits = schedule
    m, n, k, groups = problem.m, problem.n, problem.k, problem.groups
    cluster_tile_m, resident_clusters = tile.m * cluster_m, schedule.count_resident_clusters(compute_units)
    tile_columns = schedule.select_tile_columns(problem, compute_units)
    cluster_tiles_n = ceil(n / (tile_columns * cluster_n))
    mainloop_cycles: float = tile.get_cycles_per_k_block(problem.scale_format)
    if problem.mode == "grouped":  # assumes uniformly random routing, so group sizes are Poisson distributed
        mean_rows, total_rows = m / groups, m
        active_groups = groups * (1 - exp(-mean_rows))
        low_rows, high_rows = max(1, mean_rows - 1.5 * sqrt(mean_rows)), mean_rows + 1.5 * sqrt(mean_rows)
        cluster_tiles_m = active_groups * (ceil(low_rows / cluster_tile_m) + ceil(high_rows / cluster_tile_m)) / 2
        if not tile.swapped and cluster_m == 1:  # warpgroups beyond a group's last row skip their wgmma
            active_warpgroups = active_groups * (ceil(low_rows / 64) + ceil(high_rows / 64)) / 2
            idle_warpgroup_fraction = 1 - active_warpgroups / (cluster_tiles_m * tile.m / 64)
            mainloop_cycles *= 1 - 0.40 * idle_warpgroup_fraction * (tile.m / 64 - 1)
        fractional_waves = cluster_tiles_m * cluster_tiles_n / resident_clusters
        waves = (fractional_waves + 0.5 + ceil(fractional_waves)) / 2
    else:
        active_groups, total_rows = groups, groups * m
        cluster_tiles_m = groups * ceil(m / cluster_tile_m)
        waves = ceil(cluster_tiles_m * cluster_tiles_n / resident_clusters)
    tile_rows, tile_area = min(tile.m, m), tile.m * tile.n

    misalignment_penalty = 2.47 if k % 32 else 1.38 if k % 128 else 1  # rows cross sectors or cache lines
    loaded_rows = tile_rows / cluster_n + tile_columns / cluster_m
    load_cycles = _CYCLES_PER_LOADED_ROW * max(tile_rows + tile_columns, misalignment_penalty * loaded_rows)
    k_block_count = ceil(k / (tile.k * splits)) * tile.k / BLOCK_K
    cycles = waves * k_block_count * max(mainloop_cycles, load_cycles) + max(waves - 1, 0) * (1120 + 0.039 * tile_area)
    sm_time = cycles / _CYCLES_PER_MICROSECOND + _THROTTLING_MICROSECONDS_PER_FMA * total_rows * n * k

    if cluster_n > 1 and tile.m < m <= n and problem.mode != "grouped":
        sm_time *= _X_MULTICAST_PENALTY

    w_factor = _CTA_PAIR_W_FACTOR if schedule.launches_cta_pairs(problem) else 1
    l2_rows = total_rows * cluster_tiles_n + w_factor * n * cluster_tiles_m
    l2_time = misalignment_penalty * k * l2_rows / _L2_BYTES_PER_MICROSECOND
    idle_sm_fraction = 1 - cluster_tiles_m * cluster_tiles_n * schedule.cluster_size / (waves * compute_units)
    x_dram_bytes = max(0, total_rows * k - L2_RESIDENT_X_BYTES) * (1.2 + 0.456 * min(cluster_tiles_n, 7))
    dram_time = (x_dram_bytes + n * (active_groups * k + 0.94 * total_rows)) / _DRAM_BYTES_PER_MICROSECOND
    dram_time *= (1 + 0.15 * idle_sm_fraction * idle_sm_fraction) * (_WIDE_TILE_DRAM_PENALTY if tile.n > 64 else 1)

    # Neither the first stage's loads nor the last tile's stores overlap a mainloop.
    exposed_cycles = 0.001 * (tile_rows + tile_columns) * tile.k
    if splits > 1:
        exposed_cycles += 600 + 6 * splits + 0.294 * tile_area * (1 - 1 / splits) + 0.411 * tile_rows * tile.n / splits
    elif tile.has_tma_epilogue:
        exposed_cycles += 781 + 0.106 * tile_rows * tile.n
    else:
        exposed_cycles += 0.411 * tile_rows * 64
    latency = 3.05 if cluster_m * cluster_n > 1 else 2.62  # multicast adds two cluster barriers
    bottleneck_time = (sm_time**_NORM_ORDER + l2_time**_NORM_ORDER + dram_time**_NORM_ORDER) ** (1 / _NORM_ORDER)
    return bottleneck_time + latency + exposed_cycles / _CYCLES_PER_MICROSECOND
