"""How tiles are distributed over SMs: clusters that multicast operands or split K."""

from typing import NamedTuple

from jitgemm.backends.hopper.tiles import Tile
from jitgemm.problem.gemm import GemmProblem, ceil_div, round_up

H100_SM_COUNT = 132
L2_RESIDENT_X_BYTES = 16 << 20  # approximately how much of x stays in L2 while w is streamed
# Resident clusters on an H100 SXM, by cluster size. A cluster cannot span GPCs, so large clusters leave SMs unused.
_H100_RESIDENT_CLUSTERS = {1: 132, 2: 66, 3: 39, 4: 30, 6: 17, 8: 15}
# A smaller weight is faster on fewer SMs, because the dependent launch then starts on the idle ones.
_MIN_WEIGHT_BYTES_FOR_NARROW_TILES = 4 << 20


class Schedule(NamedTuple):
    """A tile shape and a cluster configuration. The configuration is set at launch, so it needs no separate binary.

    A cluster tile is the set of tiles that one cluster computes together.
    """

    shape: Tile
    cluster_m: int = 1  # CTAs that share a tile of w by multicast
    cluster_n: int = 1  # CTAs that share a tile of x by multicast
    splits: int = 1  # CTAs that split K; such a cluster does not multicast

    @property
    def cluster_size(self) -> int:
        return self.cluster_m * self.cluster_n * self.splits

    def launches_cta_pairs(self, problem: GemmProblem) -> bool:
        """Whether independent CTAs are launched as clusters of two, because adjacent SMs load the same w faster."""
        return self.cluster_size == 1 and problem.m > self.shape.m and problem.mode != "grouped"

    def count_resident_clusters(self, compute_units: int) -> int:
        return max(1, _H100_RESIDENT_CLUSTERS[self.cluster_size] * compute_units // H100_SM_COUNT)

    def select_tile_columns(self, problem: GemmProblem, compute_units: int) -> int:
        """Return the number of columns that each tile uses. Peak DRAM bandwidth requires loads from nearly every SM."""
        tile = self.shape
        if not (
            problem.groups * problem.n * problem.k >= _MIN_WEIGHT_BYTES_FOR_NARROW_TILES
            and tile.supports_narrowing(problem.scale_format)
            and self.cluster_m == 1
            and problem.mode != "grouped"
        ):
            return tile.n
        cluster_tiles_m = problem.groups * self.count_cluster_tiles_m(problem)
        cluster_tile_count = cluster_tiles_m * ceil_div(problem.n, tile.n * self.cluster_n)
        # The largest count that adds no wave.
        cluster_tiles_n = round_up(cluster_tile_count, self.count_resident_clusters(compute_units)) // cluster_tiles_m
        column_alignment = 8 if tile.has_tma_epilogue else 1  # TMA stores are 16-byte aligned
        return round_up(ceil_div(problem.n, cluster_tiles_n * self.cluster_n), column_alignment)

    def count_cluster_tiles_m(self, problem: GemmProblem) -> int:
        return ceil_div(problem.m, self.shape.m * self.cluster_m)

    def count_cluster_tiles_n(self, problem: GemmProblem, compute_units: int) -> int:
        return ceil_div(problem.n, self.select_tile_columns(problem, compute_units) * self.cluster_n)

    def count_max_cluster_tiles(self, problem: GemmProblem, compute_units: int) -> int:
        """Return the exact count, or for a grouped GEMM an upper bound: each group may add a row of partial tiles."""
        count_m = self.count_cluster_tiles_m(problem)
        count_m = min(count_m + problem.groups, problem.m) if problem.mode == "grouped" else count_m * problem.groups
        return count_m * self.count_cluster_tiles_n(problem, compute_units)
