"""SGLang's kernels: CUTLASS for row and per-tensor scales, DeepGEMM for block scales, and Triton for MoE layers."""

from functools import cache, partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from jitgemm.bench.inputs import BenchmarkInputs
from jitgemm.bench.peers.deepgemm import load_deepgemm
from jitgemm.bench.peers.interface import (
    BF16,
    Implementation,
    LinearLayer,
    MoeLayer,
    expand_to_row_scales,
    make_column_major,
    make_triton_moe_options,
)
from jitgemm.problem.gemm import SCALE_BLOCK, ScaleKind, ceil_div
from jitgemm.problem.moe import MoeProblem
from jitgemm.tensors.moe import MoeArguments

_MIN_GROUP_MAXIMUM = 1e-10  # the default `eps` of SGLang's group quantizer


def prepare_gemm(inputs: BenchmarkInputs) -> Implementation:
    gemm, x_scale = import_module("sgl_kernel").fp8_scaled_mm, expand_to_row_scales(inputs.x_scale, inputs.x)
    return Implementation(
        lambda w, w_scale: partial(gemm, inputs.x, w.T, x_scale, expand_to_row_scales(w_scale, w), BF16)
    )


def prepare_linear(w: Tensor, w_scale: Tensor, kind: ScaleKind) -> LinearLayer:
    prepare = _prepare_deepgemm_linear if kind == "block" else _prepare_cutlass_linear
    return prepare(import_module("sgl_kernel"), w, w_scale)


def prepare_moe(problem: MoeProblem, arguments: MoeArguments) -> MoeLayer:
    module = import_module("sglang.srt.layers.moe.moe_runner.triton_utils.fused_moe")
    _publish_default_config()
    options = make_triton_moe_options(problem, arguments)
    # As in the engine, the kernels test for other ranks' experts only under expert parallelism.
    return partial(module.fused_experts_impl, *arguments[:3], filter_expert=False, **options)


def _prepare_cutlass_linear(kernels: Any, w: Tensor, w_scale: Tensor) -> LinearLayer:
    w_transposed = w.T

    def run_linear(x: Tensor) -> Tensor:
        quantized, x_scale = torch.empty_like(x, dtype=w.dtype), w_scale.new_empty(len(x), 1)
        kernels.sgl_per_token_quant_fp8(x, quantized, x_scale)
        return kernels.fp8_scaled_mm(quantized, w_transposed, x_scale, w_scale, BF16)

    return run_linear


def _prepare_deepgemm_linear(kernels: Any, w: Tensor, w_scale: Tensor) -> LinearLayer:
    gemm, limit, (n, k) = load_deepgemm().fp8_gemm_nt, torch.finfo(w.dtype).max, w.shape
    if k % SCALE_BLOCK:
        raise ValueError("requires K to be a multiple of the scale block")

    def run_linear(x: Tensor) -> Tensor:
        quantized, out = torch.empty_like(x, dtype=w.dtype), x.new_empty(len(x), n)
        x_scale = make_column_major(w_scale, len(x), ceil_div(k, SCALE_BLOCK))
        kernels.sgl_per_token_group_quant_8bit(x, quantized, x_scale, SCALE_BLOCK, _MIN_GROUP_MAXIMUM, -limit, limit)
        gemm((quantized, x_scale), (w, w_scale), out, compiled_dims="nk")
        return out

    return run_linear


@cache
def _publish_default_config() -> None:
    """The MoE layer reads the server's options, and its process group, which a single rank does not use."""
    context = import_module("sglang.srt.runtime_context")
    server_args = import_module("sglang.srt.server_args").ServerArgs(model_path="dummy")  # loads no model
    context.publish(server_args, role="scheduler", ranks=context.SpawnRanks(world_rank=0))
    context.get_parallel().override_permanently(tp_group=None)
