"""The planner's `Instance` protocol, implemented for an AMD tile and a split-K factor."""

from functools import cache
from typing import NamedTuple

from jitgemm.backends.amd import fusion
from jitgemm.backends.amd.arguments import SINGLE_ROW_TILE, TileGrid, make_amd_arguments
from jitgemm.backends.amd.cost_model import RATES, TILE_FACTORS, CostModel
from jitgemm.backends.amd.tiles import Tile
from jitgemm.problem.gemm import FLOAT_BYTES, GemmProblem, ScaleFormat, ceil_div, round_up
from jitgemm.problem.kernel import KernelSpec, LaunchConfig
from jitgemm.targets import GpuSpec, get_target

GRID_WIDTH = 2**22  # must match kernel_src/amd/arguments.h
MAX_WORKGROUPS = 2**31
REDUCE_THREADS = 256


class Instance(NamedTuple):
    target: str
    shape: Tile
    splits: int = 1  # if above 1, partials are written to the workspace and the reduce kernel sums them

    @property
    def name(self) -> str:
        return self.shape.name if self.splits == 1 else f"{self.shape.name}_split{self.splits}"

    @property
    def tile(self) -> tuple[int, int, int]:
        return self.shape.m, self.shape.n, self.shape.k

    def get_unsupported_reason(self, problem: GemmProblem) -> str | None:
        if self.shape.family == "ck_row" and problem.scale_format is ScaleFormat.BLOCK:
            return "it applies scales in the epilogue, but these scales vary along K"
        if self.shape.family == "ck_block" and problem.scale_format is ScaleFormat.ROW:
            return "it requires scales that vary along K"
        if self.shape.is_preshuffled != problem.w.is_preshuffled:
            return f"it cannot read a {problem.w.weight_layout} weight"
        if self.splits > 1 and problem.mode == "grouped":
            return "a grouped GEMM does not support split-K"
        if problem.batch_invariant and (self.splits > 1 or not self.shape.is_batch_invariant):
            return "its order of summation differs from that of the batch-invariant tiles"
        if problem.quantization:
            shared_bytes = fusion.count_shared_bytes(self.shape, problem.m, self._compute_k_per_split(problem))
            if shared_bytes > get_target(self.target).max_shared_bytes_per_workgroup:
                return "a workgroup's part of the quantized x does not fit in LDS"
        return None

    def estimate_microseconds(self, problem: GemmProblem, gpu_spec: GpuSpec) -> float:
        cost_model = _get_cost_model(self.shape, self.target)
        return cost_model.estimate_microseconds(problem, gpu_spec.compute_units, self.splits)

    def list_kernels(self, problem: GemmProblem) -> tuple[KernelSpec, ...]:
        get_kernel = fusion.get_fused_kernel if problem.quantization else Tile.get_kernel
        gemm_kernel = get_kernel(self.shape, self.target)
        return (
            (gemm_kernel,)
            if self._count_splits(problem) == 1
            else (gemm_kernel, get_split_k_reduce_kernel(self.target))
        )

    def build_launches(self, problem: GemmProblem, gpu_spec: GpuSpec) -> tuple[LaunchConfig, ...]:
        gemm_kernel, *reduce_kernels = self.list_kernels(problem)
        batch_count = problem.groups if problem.mode == "batched" else 1
        tiles = TileGrid(
            row_tiles=self._count_row_tiles(problem),
            column_tiles=ceil_div(problem.n, self.shape.n),
            splits=self._count_splits(problem),
            k_per_split=self._compute_k_per_split(problem),
        )
        arguments = make_amd_arguments(problem, tiles)
        if arguments.parameters.mode == SINGLE_ROW_TILE:
            grid = (tiles.column_tiles, tiles.splits, 1)
        else:
            grid = compute_grid(tiles.row_tiles * tiles.column_tiles * tiles.splits, batch_count)
        threads, shared_bytes = self.shape.threads, 0
        if problem.quantization:
            threads = fusion.QUANTIZER_THREADS
            shared_bytes = fusion.count_quantized_x_bytes(problem.m, tiles.k_per_split)
        launches = [LaunchConfig(gemm_kernel, grid, threads, arguments.pack_integers(), shared_bytes)]
        for kernel in reduce_kernels:
            tiles = tiles._replace(row_tiles=problem.m, column_tiles=ceil_div(problem.n, REDUCE_THREADS))
            grid = compute_grid(tiles.row_tiles * tiles.column_tiles, batch_count)
            launches.append(
                LaunchConfig(kernel, grid, REDUCE_THREADS, make_amd_arguments(problem, tiles).pack_integers())
            )
        return tuple(launches)

    def get_workspace_bytes(self, problem: GemmProblem) -> int:
        split_count = self._count_splits(problem)
        return 0 if split_count == 1 else split_count * problem.groups * problem.m * problem.n * FLOAT_BYTES["float32"]

    @property
    def has_fused_kernel(self) -> bool:
        return self.shape in fusion.FUSED_TILES

    def prefers_fusion(self, problem: GemmProblem, gpu_spec: GpuSpec) -> bool:
        return fusion.is_fusion_faster(self.shape, problem, self._compute_k_per_split(problem), gpu_spec)

    def _compute_k_per_split(self, problem: GemmProblem) -> int:
        return round_up(ceil_div(problem.k, self.splits), self.shape.k)

    def _count_splits(self, problem: GemmProblem) -> int:
        """Each split has at least one K tile, so the count is below `self.splits` if K is small."""
        return ceil_div(problem.k, self._compute_k_per_split(problem))

    def _count_row_tiles(self, problem: GemmProblem) -> int:
        if problem.mode != "grouped":
            return ceil_div(problem.m, self.shape.m)
        # In the worst case each group, and the rows past the last group, ends in a tile of one row.
        partial_tile_count = min(problem.groups + 1, problem.m)
        return partial_tile_count + (problem.m - partial_tile_count) // self.shape.m


def get_split_k_reduce_kernel(target: str) -> KernelSpec:
    """Return the kernel that sums split-K partials. Its symbol name is part of the stored cache format."""
    return KernelSpec(target, "add_splits", "amd/split_k_reduce.hip", (("THREADS", REDUCE_THREADS),))


@cache
def _get_cost_model(tile: Tile, target: str) -> CostModel:
    family = "ck_row" if tile.family == "ck_row" else "ck_block"  # the fallback kernel also scales in its mainloop
    return CostModel(tile, target, RATES[target, family + tile.layout_suffix], TILE_FACTORS[target].get(tile.name, 1.0))


def compute_grid(workgroup_count: int, batch_count: int) -> tuple[int, int, int]:
    if workgroup_count > MAX_WORKGROUPS:
        raise ValueError(f"the GEMM has {workgroup_count:,} tiles, above the limit of {MAX_WORKGROUPS:,}; split it")
    return min(workgroup_count, GRID_WIDTH), ceil_div(workgroup_count, GRID_WIDTH), batch_count
