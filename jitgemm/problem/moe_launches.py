"""A MoE layer's workspace, and the launches of the kernels that both vendors compile from kernel_src/moe."""

from typing import NamedTuple, get_args

from jitgemm.problem.arguments import FLOAT_CODES, flatten_integers, make_scale_integers
from jitgemm.problem.gemm import SCALE_BLOCK, VECTOR_BYTES, ceil_div, round_up
from jitgemm.problem.kernel import KernelSpec, LaunchConfig
from jitgemm.problem.moe import Activation, MoeProblem, Projection
from jitgemm.problem.moe_arguments import (
    ActivateIntegers,
    CombineIntegers,
    MoeGemmIntegers,
    Partials,
    QuantizedRows,
    RouteIntegers,
    Routing,
)
from jitgemm.targets import TARGETS

SPLIT_ALIGNMENT = 4 * SCALE_BLOCK  # of a K split, so that its group scales start on a 16-byte boundary
MAX_UNSORTED_PAIRS = 32  # one warp reads them

_VECTOR_SIZE = 8  # as in kernel_src/moe/vectors.h
_BUFFER_ALIGNMENT = 256
_THREADS = {"route": 512, "activate": 128, "combine": 128}
_ROUTE_VECTORS_PER_THREAD = 4
_MAX_SORT_BLOCKS = 64
_MAX_FP32_GATE_UP_BYTES = 8 << 20  # a larger output would add DRAM traffic
_MIN_PARTIALS_LIMIT = 1 << 20
_MIN_COMBINE_WARPS = 8192  # with fewer, a warp sums only one vector per lane


class Tiling(NamedTuple):
    """The parameters of one projection's GEMM that the layer's other kernels depend on."""

    row_tile_height: int  # a power of two
    tile_n: int
    k_per_split: int
    fuses_activation: bool = False  # its epilogue applies the activation
    is_unsorted: bool = False  # it needs neither the routing nor the activation kernel
    reads_weights_once: bool = False  # most active experts have one row tile; the planner sets it


class MoeWorkspace:
    """Assigns the offset of every temporary buffer. Offset 0 holds `struct RoutingSummary`."""

    def __init__(self, problem: MoeProblem, tilings: tuple[Tiling, Tiling]) -> None:
        self.problem, self.tilings, self.byte_count = problem, tilings, _BUFFER_ALIGNMENT
        self.is_unsorted = tilings[Projection.GATE_UP].is_unsorted
        self.routing = Routing(
            pair_count=problem.pair_count,
            top_k=problem.top_k,
            expert_count=problem.experts,
            id_limit=min(problem.global_experts or problem.experts, 2**31 - 1),
            id_bytes=problem.id_bytes,
            expert_map_bytes=problem.expert_map_bytes,
        )
        self.pair_rows_offset = 0 if self.is_unsorted else self._allocate_buffer(4 * problem.pair_count)
        self.row_tokens_offset = self._allocate_buffer(4 * problem.pair_count)
        self.quantized = self._allocate_quantized_rows(problem.tokens, problem.hidden)
        self.activated = self._allocate_quantized_rows(problem.pair_count, problem.inner)
        capacities = [self._count_max_row_tiles(tiling.row_tile_height) for tiling in tilings]
        table_offsets = [self._allocate_buffer(16 * capacity) for capacity in capacities]
        gate_up_bytes, down_bytes = map(self._count_output_bytes, Projection)
        # If the activation kernel runs, the first GEMM's output is dead before the second GEMM writes.
        gate_up_offset = self._allocate_buffer(gate_up_bytes if self.is_unsorted else max(gate_up_bytes, down_bytes))
        output_offsets = gate_up_offset, self._allocate_buffer(down_bytes) if self.is_unsorted else gate_up_offset
        self.gemms = tuple(map(self._make_gemm_integers, Projection, table_offsets, capacities, output_offsets))

    def _allocate_buffer(self, byte_count: int) -> int:
        offset, self.byte_count = self.byte_count, round_up(self.byte_count + byte_count, _BUFFER_ALIGNMENT)
        return offset

    def _allocate_quantized_rows(self, row_count: int, column_count: int) -> QuantizedRows:
        group_count = ceil_div(column_count, SCALE_BLOCK)
        scale_row_stride = round_up(group_count, VECTOR_BYTES // 4)
        values_offset = self._allocate_buffer(row_count * group_count * SCALE_BLOCK)
        scales_offset = self._allocate_buffer(4 * row_count * scale_row_stride)
        return QuantizedRows(values_offset, scales_offset, group_count, scale_row_stride)

    def _count_max_row_tiles(self, tile_height: int) -> int:
        """In the worst case, every expert's last tile has one row."""
        problem = self.problem
        partial_tiles = problem.pair_count if self.is_unsorted else min(problem.experts, problem.pair_count)
        return partial_tiles + (problem.pair_count - partial_tiles) // tile_height

    def _describe_output(self, projection: Projection, offset: int) -> Partials:
        n, k = self.problem.get_weight_shape(projection)
        row_stride, split_count = round_up(n, _VECTOR_SIZE), ceil_div(k, self.tilings[projection].k_per_split)
        split_stride = self.problem.pair_count * row_stride
        # bf16, even for an fp16 x, because a value may be out of fp16's range before the routing weight is applied.
        is_rounded = split_count == 1 and (projection is Projection.DOWN or not fits_fp32_gate_up(self.problem))
        return Partials(
            offset, row_stride, split_stride, split_count, FLOAT_CODES["bfloat16" if is_rounded else "float32"]
        )

    def _count_output_bytes(self, projection: Projection) -> int:
        output = self._describe_output(projection, 0)
        element_count = 0 if self.tilings[projection].fuses_activation else output.split_count * output.split_stride
        return element_count * (4 if output.type == FLOAT_CODES["float32"] else 2)

    def _make_gemm_integers(
        self, projection: Projection, table_offset: int, capacity: int, output_offset: int
    ) -> MoeGemmIntegers:
        problem, tiling, weights = self.problem, self.tilings[projection], self.problem.weights[projection]
        n, k = problem.get_weight_shape(projection)
        return MoeGemmIntegers(
            projection=projection,
            n=n,
            k=k,
            input=self.activated if projection is Projection.DOWN else self.quantized,
            row_tokens_offset=self.row_tokens_offset,
            row_tiles_offset=table_offset,
            row_tile_capacity=capacity,
            column_tile_count=ceil_div(n, tiling.tile_n),
            k_per_split=tiling.k_per_split,
            w_row_stride=weights.layout.row_stride,
            w_group_stride=weights.layout.group_stride,
            has_block_scales=problem.has_block_scales(projection),
            w_scales=make_scale_integers(weights.scale),
            bias_stride=weights.bias.column_stride,
            bias_group_stride=weights.bias.group_stride,
            bias_type=FLOAT_CODES[weights.bias_dtype or "float32"],
            output=self._describe_output(projection, output_offset),
            activation=get_args(Activation).index(problem.activation),
            activated=self.activated,
        )


def get_max_partials_bytes(problem: MoeProblem) -> int:
    """Bound a GEMM's fp32 output, so that the workspace stays below what a layer of `grouped_gemm` calls needs."""
    return max(_MIN_PARTIALS_LIMIT, problem.pair_count * (3 * problem.inner + 4 * problem.hidden))


def fits_fp32_gate_up(problem: MoeProblem) -> bool:
    """Whether the first GEMM stores fp32 even without split-K, which avoids one rounding."""
    if problem.batch_invariant:
        return False
    return 8 * problem.pair_count * problem.inner <= min(_MAX_FP32_GATE_UP_BYTES, get_max_partials_bytes(problem))


def list_shared_kernels(target: str) -> tuple[KernelSpec, ...]:
    return tuple(_make_kernel_spec(target, stage) for stage in _THREADS)


def build_route_launch(workspace: MoeWorkspace, target: str, prefetch_bytes: int) -> LaunchConfig:
    """`prefetch_bytes` is how much of w_gate_up to prefetch into L2."""
    problem, gemm, threads = workspace.problem, workspace.gemms[Projection.GATE_UP], _THREADS["route"]
    pairs_per_block = max(2 * threads, round_up(ceil_div(problem.pair_count, _MAX_SORT_BLOCKS), threads))
    prefetch_pair_count, bytes_per_segment = _divide_prefetch(problem, gemm, prefetch_bytes)
    integers = RouteIntegers(
        token_count=problem.tokens,
        hidden_size=problem.hidden,
        x_row_stride=problem.x_row_stride,
        x_type=FLOAT_CODES[problem.x_dtype],
        quantized=workspace.quantized,
        routing=workspace.routing,
        pair_rows_offset=workspace.pair_rows_offset,
        row_tokens_offset=workspace.row_tokens_offset,
        row_tiles_offset=tuple(gemm.row_tiles_offset for gemm in workspace.gemms),
        tile_height_shift=tuple(tiling.row_tile_height.bit_length() - 1 for tiling in workspace.tilings),
        sort_block_count=ceil_div(problem.pair_count, pairs_per_block),
        pairs_per_block=pairs_per_block,
        prefetch_block_count=ceil_div(prefetch_pair_count * gemm.n * gemm.output.split_count, threads),
        prefetch_pair_count=prefetch_pair_count,
        prefetch_bytes=bytes_per_segment,
        split_count=gemm.output.split_count,
        k_per_split=gemm.k_per_split,
        w_row_count=gemm.n,
        w_row_stride=gemm.w_row_stride,
        w_group_stride=gemm.w_group_stride,
    )
    vector_count = problem.tokens * workspace.quantized.group_count * SCALE_BLOCK // _VECTOR_SIZE
    quantize_block_count = ceil_div(vector_count, threads * _ROUTE_VECTORS_PER_THREAD)
    block_count = integers.sort_block_count + integers.prefetch_block_count + quantize_block_count
    return _build_launch(target, "route", block_count * threads, integers)


def build_activate_launch(workspace: MoeWorkspace, target: str) -> LaunchConfig:
    problem, gemm = workspace.problem, workspace.gemms[Projection.GATE_UP]
    integers = ActivateIntegers(
        inner_size=problem.inner,
        activation=gemm.activation,
        partials=gemm.output,
        activated=workspace.activated,
    )
    vector_count = problem.pair_count * workspace.activated.group_count * SCALE_BLOCK // _VECTOR_SIZE
    return _build_launch(target, "activate", vector_count, integers)


def build_combine_launch(workspace: MoeWorkspace, target: str) -> LaunchConfig:
    problem, gemm = workspace.problem, workspace.gemms[Projection.DOWN]
    warp_size = TARGETS[target].warp_size
    vectors_per_row = ceil_div(problem.hidden, _VECTOR_SIZE)
    is_large = problem.tokens * vectors_per_row >= _MIN_COMBINE_WARPS * warp_size and gemm.output.split_count == 1
    vectors_per_warp = warp_size * (1 if not is_large or problem.top_k > 5 else 2 if problem.top_k > 2 else 4)
    integers = CombineIntegers(
        routing=workspace.routing,
        token_count=problem.tokens,
        vectors_per_row=vectors_per_row,
        vectors_per_warp=vectors_per_warp,
        warps_per_token=ceil_div(vectors_per_row, vectors_per_warp),
        topk_weights_type=FLOAT_CODES[problem.topk_weights_dtype],
        out_row_stride=problem.out_row_stride,
        out_type=FLOAT_CODES[problem.x_dtype],
        pair_rows_offset=workspace.pair_rows_offset,
        partials=gemm.output,
    )
    return _build_launch(target, "combine", problem.tokens * integers.warps_per_token * warp_size, integers)


def _divide_prefetch(problem: MoeProblem, gemm: MoeGemmIntegers, byte_count: int) -> tuple[int, int]:
    """Return the number of pairs whose expert is prefetched, and the bytes of each K split of each row."""
    segments_per_pair, min_segment_bytes = gemm.n * gemm.output.split_count, 256
    pair_count = min(problem.top_k, byte_count // (segments_per_pair * min_segment_bytes))
    if not pair_count:
        return 0, 0
    return pair_count, min(gemm.k_per_split, byte_count // (pair_count * segments_per_pair) // 128 * 128)


def _build_launch(target: str, stage: str, thread_count: int, integers: tuple[object, ...]) -> LaunchConfig:
    grid = (ceil_div(thread_count, _THREADS[stage]), 1, 1)
    return LaunchConfig(_make_kernel_spec(target, stage), grid, _THREADS[stage], flatten_integers(integers))


def _make_kernel_spec(target: str, stage: str) -> KernelSpec:
    constants = {"THREADS": _THREADS[stage], "NATIVE_FNUZ": int(not TARGETS[target].uses_ocp_fp8)}
    if stage == "route":
        constants["VECTORS_PER_THREAD"] = _ROUTE_VECTORS_PER_THREAD
    return KernelSpec(target, f"moe_{stage}", f"moe/{stage}.cpp", tuple(constants.items()))
