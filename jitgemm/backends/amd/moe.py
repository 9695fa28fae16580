"""The tiles and launches of kernel_src/amd/ck_moe.hip."""

from collections.abc import Sequence
from functools import cache
from math import ceil
from typing import NamedTuple

from jitgemm.backends.amd.instance import Instance, compute_grid
from jitgemm.backends.amd.tiles import TILES, Tile
from jitgemm.problem.arguments import flatten_integers
from jitgemm.problem.gemm import ScaleFormat, ceil_div, make_packed_problem, round_up
from jitgemm.problem.kernel import KernelSpec, LaunchConfig
from jitgemm.problem.moe import MoeProblem, Projection
from jitgemm.problem.moe_launches import SPLIT_ALIGNMENT, MoeWorkspace, Tiling
from jitgemm.targets import GpuSpec

ROUTE_PREFETCH_BYTES = 0  # gfx9 has no prefetch instruction

_TILE_SHAPES = ((16, 64), (64, 128), (128, 128))
_SPLIT_COUNTS = (2, 4, 8)  # of the 16-row tile


class MoeInstance(NamedTuple):
    target: str
    tile: Tile
    splits: int = 1

    @property
    def name(self) -> str:
        return self.kernel.name + (f"_split{self.splits}" if self.splits > 1 else "")

    @property
    def kernel(self) -> KernelSpec:
        prefix = f"ck_moe{self.tile.layout_suffix}"
        kernel, name = self.tile.get_kernel(self.target), f"{prefix}_{self.tile.m}x{self.tile.n}x{self.tile.k}"
        return kernel._replace(name=name, template=f"amd/{prefix}.hip")

    @property
    def is_unsorted(self) -> bool:
        return False

    def get_tiling(self, problem: MoeProblem, projection: Projection) -> Tiling:
        _, k = problem.get_weight_shape(projection)
        return Tiling(self.tile.m, self.tile.n, round_up(ceil_div(k, self.splits), SPLIT_ALIGNMENT))

    def estimate_microseconds(self, problem: MoeProblem, projection: Projection, gpu_spec: GpuSpec) -> float:
        """Return the estimate for a grouped GEMM over the active experts, which runs the same mainloop."""
        row_count, groups = ceil(problem.estimate_rows()), ceil(problem.estimate_active_experts())
        n, k = problem.get_weight_shape(projection)
        grouped_problem = make_packed_problem(row_count, n, k, "group", "block", mode="grouped", groups=groups)
        return Instance(self.target, self.tile, self.splits).estimate_microseconds(grouped_problem, gpu_spec)

    def build_launch(self, workspace: MoeWorkspace, projection: Projection, gpu_spec: GpuSpec) -> LaunchConfig:
        gemm = workspace.gemms[projection]
        workgroup_count = gemm.row_tile_capacity * gemm.column_tile_count * gemm.output.split_count
        return LaunchConfig(self.kernel, compute_grid(workgroup_count, 1), self.tile.threads, flatten_integers(gemm))


@cache
def list_moe_instances(target: str, is_preshuffled: bool = False) -> Sequence[MoeInstance]:
    tiles = [tile for tile in TILES[ScaleFormat.BLOCK, is_preshuffled] if (tile.m, tile.n) in _TILE_SHAPES]
    return (
        *(MoeInstance(target, tile) for tile in tiles),
        *(MoeInstance(target, tiles[0], splits) for splits in _SPLIT_COUNTS),
    )
