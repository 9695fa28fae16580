"""The MoE kernels' arguments as named tuples. Field names and order are those of the structs in kernel_src/moe."""

from typing import NamedTuple

from jitgemm.problem.arguments import ScaleIntegers, make_operand_struct


class MoeOperands(NamedTuple):
    """`struct MoeOperands`. The launcher passes a plain tuple in this order."""

    x: int
    w_gate_up: int
    w_down: int
    gate_up_scale: int
    down_scale: int
    topk_weights: int
    topk_ids: int
    gate_up_bias: int
    down_bias: int
    expert_map: int
    out: int
    workspace: int
    gate_up_scale_value: float  # read if `gate_up_scale` is null
    down_scale_value: float


MOE_OPERANDS = make_operand_struct(MoeOperands)


class QuantizedRows(NamedTuple):
    values_offset: int
    scales_offset: int
    group_count: int
    scale_row_stride: int


class Partials(NamedTuple):
    offset: int
    row_stride: int
    split_stride: int
    split_count: int
    type: int


class Routing(NamedTuple):
    pair_count: int
    top_k: int
    expert_count: int
    id_limit: int
    id_bytes: int
    expert_map_bytes: int


class MoeGemmIntegers(NamedTuple):
    """The int64 fields of `struct MoeGemm`."""

    projection: int
    n: int
    k: int
    input: QuantizedRows
    row_tokens_offset: int
    row_tiles_offset: int
    row_tile_capacity: int
    column_tile_count: int
    k_per_split: int
    w_row_stride: int
    w_group_stride: int
    has_block_scales: int
    w_scales: ScaleIntegers
    bias_stride: int
    bias_group_stride: int
    bias_type: int
    output: Partials
    activation: int
    activated: QuantizedRows


class RouteIntegers(NamedTuple):
    token_count: int
    hidden_size: int
    x_row_stride: int
    x_type: int
    quantized: QuantizedRows
    routing: Routing
    pair_rows_offset: int
    row_tokens_offset: int
    row_tiles_offset: tuple[int, ...]
    tile_height_shift: tuple[int, ...]
    sort_block_count: int
    pairs_per_block: int
    prefetch_block_count: int
    prefetch_pair_count: int
    prefetch_bytes: int
    split_count: int
    k_per_split: int
    w_row_count: int
    w_row_stride: int
    w_group_stride: int


class ActivateIntegers(NamedTuple):
    inner_size: int
    activation: int
    partials: Partials
    activated: QuantizedRows


class CombineIntegers(NamedTuple):
    routing: Routing
    token_count: int
    vectors_per_row: int
    vectors_per_warp: int
    warps_per_token: int
    topk_weights_type: int
    out_row_stride: int
    out_type: int
    pair_rows_offset: int
    partials: Partials
