"""The instances and launches of kernel_src/hopper/moe_gemm.cu."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from jitgemm.backends.hopper import moe_cost_model
from jitgemm.backends.hopper.moe_tiles import MOE_TILES, MoeTile
from jitgemm.backends.hopper.tiles import BLOCK_K
from jitgemm.problem.arguments import FLOAT_CODES, flatten_integers
from jitgemm.problem.gemm import VECTOR_BYTES, ceil_div, round_up
from jitgemm.problem.kernel import KernelSpec, LaunchConfig, TensorMap
from jitgemm.problem.moe import MoeProblem, Projection
from jitgemm.problem.moe_arguments import MoeGemmIntegers, MoeOperands, Partials, Routing
from jitgemm.problem.moe_launches import SPLIT_ALIGNMENT, MoeWorkspace, Tiling
from jitgemm.targets import GpuSpec

ROUTE_PREFETCH_BYTES = 8 << 20  # approximately what DRAM delivers while the routing kernel runs
_DOWN_PREFETCH_BYTES = 48 << 10  # per CTA; approximately what DRAM delivers between the two GEMMs


class HopperMoeIntegers(NamedTuple):
    """The int64 fields of `struct Arguments` in kernel_src/hopper/moe_layout.h."""

    gemm: MoeGemmIntegers
    w_is_streamed: int
    down_group_stride: int
    down_prefetch_stride: int
    down_prefetch_bytes: int
    routing: Routing
    x_row_stride: int
    x_type: int
    gate_up: Partials


class MoeInstance(NamedTuple):
    tile: MoeTile
    splits: int = 1

    @property
    def name(self) -> str:
        return self.tile.name + (f"_split{self.splits}" if self.splits > 1 else "")

    @property
    def kernel(self) -> KernelSpec:
        return self.tile.kernel

    @property
    def is_unsorted(self) -> bool:
        return self.tile.is_unsorted

    def get_tiling(self, problem: MoeProblem, projection: Projection) -> Tiling:
        tile, (_, k) = self.tile, problem.get_weight_shape(projection)
        k_per_split = round_up(ceil_div(k, self.splits), BLOCK_K if tile.is_unsorted else SPLIT_ALIGNMENT)
        return Tiling(tile.m, tile.n, k_per_split, tile.fuses_activation, tile.is_unsorted)

    def estimate_microseconds(self, problem: MoeProblem, projection: Projection, gpu_spec: GpuSpec) -> float:
        k_per_split = self.get_tiling(problem, projection).k_per_split
        return moe_cost_model.estimate_microseconds(self.tile, k_per_split, problem, projection, gpu_spec.compute_units)

    def build_launch(self, workspace: MoeWorkspace, projection: Projection, gpu_spec: GpuSpec) -> LaunchConfig:
        problem, gemm = workspace.problem, workspace.gemms[projection]
        tile, tiles_per_row_tile = self.tile, gemm.column_tile_count * gemm.output.split_count
        down_layout = problem.weights[Projection.DOWN].layout
        down_extent = (problem.hidden - 1) * down_layout.row_stride + problem.inner
        down_slice_bytes = down_extent // tiles_per_row_tile // VECTOR_BYTES * VECTOR_BYTES
        prefetches_down = gemm.projection == Projection.GATE_UP and tile.swapped
        integers = HopperMoeIntegers(
            gemm=gemm,
            w_is_streamed=workspace.tilings[projection].reads_weights_once,
            down_group_stride=down_layout.group_stride,
            down_prefetch_stride=down_slice_bytes,
            down_prefetch_bytes=min(down_slice_bytes, _DOWN_PREFETCH_BYTES) if prefetches_down else 0,
            routing=workspace.routing,
            x_row_stride=problem.x_row_stride,
            x_type=FLOAT_CODES[problem.x_dtype],
            gate_up=workspace.gemms[Projection.GATE_UP].output,
        )
        w_map = TensorMap(
            MoeOperands._fields.index("w_gate_up") + gemm.projection,
            element_bytes=1,
            shape=(gemm.k, gemm.n, problem.experts if gemm.w_group_stride else 1),
            strides=(gemm.w_row_stride, gemm.w_group_stride),
            box=(BLOCK_K, min(tile.n, 128), 1),
            swizzle_bytes=BLOCK_K,
        )
        return LaunchConfig(
            self.kernel,
            grid=(min(gemm.row_tile_capacity * tiles_per_row_tile, gpu_spec.compute_units), 1, 1),
            threads=tile.threads,
            integers=flatten_integers(integers),
            shared_bytes=tile.shared_bytes,
            tensor_maps=(w_map,),
        )


@cache
def list_moe_instances(target: str) -> Sequence[MoeInstance]:
    return tuple(MoeInstance(tile, splits) for tile in MOE_TILES for splits in _list_split_counts(tile))


def _list_split_counts(tile: MoeTile) -> Sequence[int]:
    return range(1, 9) if tile.is_unsorted else (1, 2, 3, 4, 6, 8) if tile.m == 16 else (1, 2) if tile.swapped else (1,)
