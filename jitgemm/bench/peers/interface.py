"""What a library provides for each benchmark, and the input layouts that several libraries share."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from jitgemm.bench.inputs import BenchmarkInputs
from jitgemm.problem.gemm import SCALE_BLOCK, ScaleKind, round_up
from jitgemm.problem.moe import MoeProblem, Projection
from jitgemm.tensors.moe import MoeArguments

BF16 = torch.bfloat16


class Implementation(NamedTuple):
    bind_weight: Callable[[Tensor, Tensor], Callable[[], Any]]  # takes a weight and its scales
    get_output: Callable[[Any], Tensor] = lambda output: output  # extracts the GEMM's output, with no padding


type LinearLayer = Callable[[Tensor], Tensor]  # quantizes a contiguous bf16 x, and multiplies
type MoeLayer = Callable[[Tensor, Tensor], Tensor]  # takes topk_weights and topk_ids
type GroupedProjection = Callable[[Tensor, Tensor], Tensor]  # takes sorted rows, and each expert's end row as int32

type GemmFactory = Callable[[BenchmarkInputs], Implementation]
type LinearFactory = Callable[[Tensor, Tensor, ScaleKind], LinearLayer]  # takes w, w_scale, and "row" or "block"
type MoeFactory = Callable[[MoeProblem, MoeArguments], MoeLayer]


def make_column_major(like: Tensor, *shape: int) -> Tensor:
    """Return an uninitialized float32 tensor on `like`'s device, with contiguous and 16-byte-aligned columns."""
    *batch_shape, row_count, column_count = shape
    storage = like.new_empty(*batch_shape, column_count, round_up(row_count, 4), dtype=torch.float32)
    return storage.mT[..., :row_count, :]


def copy_column_major(scale: Tensor) -> Tensor:
    return make_column_major(scale, *scale.shape).copy_(scale)


def expand_to_row_scales(scale: Tensor, matrix: Tensor) -> Tensor:
    """Convert a per-tensor scale, for a library that has only row scales. Row scales are returned unchanged."""
    return scale.expand(*matrix.shape[:-1], 1).contiguous()


def get_moe_scale_kind(problem: MoeProblem) -> ScaleKind:
    return problem.weights[Projection.GATE_UP].scale.kind


def make_triton_moe_options(problem: MoeProblem, arguments: MoeArguments) -> dict[str, Any]:
    """Return the FP8 options of `fused_experts_impl`, which vLLM and SGLang name identically."""
    scale_kind = get_moe_scale_kind(problem)
    scales: list[Any] = [arguments.gate_up_scale, arguments.down_scale]
    w1_scale, w2_scale = (scale.flatten() if scale_kind == "tensor" else scale for scale in scales)
    return {
        "use_fp8_w8a8": True,
        "per_channel_quant": scale_kind == "row",
        "w1_scale": w1_scale,
        "w2_scale": w2_scale,
        "block_shape": [SCALE_BLOCK, SCALE_BLOCK] if scale_kind == "block" else None,
    }


def compose_moe_layer(
    arguments: MoeArguments, project_gate_up: GroupedProjection, project_down: GroupedProjection
) -> MoeLayer:
    """For a library that has only a grouped GEMM: torch operations sort the rows, activate and sum."""
    expert_ids = torch.arange(len(arguments.w_down), dtype=torch.int32, device=arguments.x.device)

    def run_layer(topk_weights: Tensor, topk_ids: Tensor) -> Tensor:
        sorted_ids, pairs = topk_ids.flatten().sort()
        end_rows = torch.searchsorted(sorted_ids, expert_ids, right=True, out_int32=True)
        gate, up = project_gate_up(arguments.x[pairs // topk_ids.shape[1]], end_rows).chunk(2, dim=1)
        rows = project_down(torch.nn.functional.silu(gate) * up, end_rows)
        rows_by_token = torch.empty_like(rows).index_copy_(0, pairs, rows).view(*topk_ids.shape, -1)
        return torch.bmm(topk_weights[:, None].to(rows.dtype), rows_by_token)[:, 0]

    return run_layer
