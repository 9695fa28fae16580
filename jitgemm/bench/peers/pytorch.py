"""torch's FP8 GEMMs, and a MoE layer on its bf16 grouped GEMM."""

from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from jitgemm.bench.inputs import BenchmarkInputs
from jitgemm.bench.peers.interface import (
    BF16,
    GroupedProjection,
    Implementation,
    LinearLayer,
    MoeLayer,
    compose_moe_layer,
    copy_column_major,
)
from jitgemm.ops.api import quantize
from jitgemm.problem.gemm import ScaleKind
from jitgemm.problem.moe import MoeProblem
from jitgemm.tensors.moe import MoeArguments
from jitgemm.tensors.reference import dequantize


def prepare_gemm(inputs: BenchmarkInputs, use_fast_accum: bool = False) -> Implementation:
    gemm = partial(torch._scaled_mm, out_dtype=BF16, use_fast_accum=use_fast_accum)
    # cuBLAS reads block scales with 16-byte-aligned columns, whatever their strides.
    convert_scale = copy_column_major if inputs.w_kind == "block" else lambda scale: scale
    x_scale = convert_scale(inputs.x_scale)
    return Implementation(lambda w, w_scale: partial(gemm, inputs.x, w.T, x_scale, convert_scale(w_scale.t())))


def prepare_grouped_gemm(inputs: BenchmarkInputs, use_fast_accum: bool = False) -> Implementation:
    gemm = partial(torch._scaled_grouped_mm, out_dtype=BF16, use_fast_accum=use_fast_accum)
    x_scale, group_offsets = inputs.x_scale.flatten(), inputs.make_device_tensor(list(accumulate(inputs.group_sizes)))
    return Implementation(lambda w, w_scale: partial(gemm, inputs.x, w.mT, x_scale, w_scale.flatten(1), group_offsets))


def prepare_batched_gemm(inputs: BenchmarkInputs, use_fast_accum: bool = False) -> Implementation:
    gemm = partial(torch._scaled_grouped_mm, out_dtype=BF16, use_fast_accum=use_fast_accum)
    x_scale = inputs.x_scale.flatten(1)
    return Implementation(lambda w, w_scale: partial(gemm, inputs.x, w.mT, x_scale, w_scale.flatten(1)))


def prepare_linear(w: Tensor, w_scale: Tensor, kind: ScaleKind, use_fast_accum: bool = False) -> LinearLayer:
    """Uses jitgemm's quantizer, which takes one launch where torch's operations take five. Row scales only."""
    w, w_scale = w.t(), w_scale.t()

    def run_linear(x: Tensor) -> Tensor:
        x, x_scale = quantize(x)
        return torch._scaled_mm(x, w, x_scale, w_scale, out_dtype=BF16, use_fast_accum=use_fast_accum)

    return run_linear


def prepare_bf16_moe(problem: MoeProblem, arguments: MoeArguments) -> MoeLayer:
    def prepare_projection(w: Tensor, w_scale: Any) -> GroupedProjection:
        weight = dequantize(w, w_scale, BF16).mT
        return lambda rows, end_rows: torch.nn.functional.grouped_mm(rows, weight, offs=end_rows)

    return compose_moe_layer(
        arguments,
        prepare_projection(arguments.w_gate_up, arguments.gate_up_scale),
        prepare_projection(arguments.w_down, arguments.down_scale),
    )
