"""vLLM's kernels: CUTLASS for dense GEMMs, and Triton for MoE layers. On AMD, the dense GEMM is also Triton."""

from functools import partial
from importlib import import_module

from torch import Tensor

from jitgemm.bench.inputs import BenchmarkInputs
from jitgemm.bench.peers.interface import BF16, Implementation, LinearLayer, MoeLayer, make_triton_moe_options
from jitgemm.problem.gemm import SCALE_BLOCK, ScaleKind
from jitgemm.problem.moe import MoeProblem
from jitgemm.tensors.moe import MoeArguments


def prepare_gemm(inputs: BenchmarkInputs) -> Implementation:
    gemm = import_module("vllm._custom_ops").cutlass_scaled_mm
    x_scale = inputs.x_scale.T.contiguous().T if inputs.w_kind == "block" else inputs.x_scale
    return Implementation(lambda w, w_scale: partial(gemm, inputs.x, w.T, x_scale, w_scale.t(), BF16))


def prepare_linear(w: Tensor, w_scale: Tensor, kind: ScaleKind) -> LinearLayer:
    ops, w, w_scale = import_module("vllm._custom_ops"), w.T, w_scale.T
    if kind == "block":
        quantize_groups = import_module(
            "vllm.model_executor.layers.quantization.utils.fp8_utils"
        ).per_token_group_quant_fp8
        quantize = partial(quantize_groups, group_size=SCALE_BLOCK, column_major_scales=True, use_ue8m0=False)
    else:
        quantize = partial(ops.scaled_fp8_quant, use_per_token_if_dynamic=True)

    def run_linear(x: Tensor) -> Tensor:
        x, x_scale = quantize(x)
        return ops.cutlass_scaled_mm(x, w, x_scale, w_scale, BF16)

    return run_linear


def prepare_moe(problem: MoeProblem, arguments: MoeArguments) -> MoeLayer:
    module = import_module("vllm.model_executor.layers.fused_moe.fused_moe")
    return partial(module.fused_experts_impl, *arguments[:3], **make_triton_moe_options(problem, arguments))
