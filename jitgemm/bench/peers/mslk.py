"""MSLK, the successor of FBGEMM's GenAI kernels."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from jitgemm.bench.inputs import BenchmarkInputs
from jitgemm.bench.peers.interface import Implementation, LinearLayer
from jitgemm.problem.gemm import SCALE_BLOCK, ScaleKind


def load_quantizers() -> dict[str, Callable[[Tensor], Any]]:
    module = import_module("mslk.quantize.triton.fp8_quantize")
    return {
        "row": module.triton_quantize_fp8_row,
        "tensor": module.triton_quantize_fp8_tensor,
        "group": module.triton_quantize_fp8_group,
        "block": partial(module.triton_quantize_fp8_block, block_m=SCALE_BLOCK, block_k=SCALE_BLOCK),
    }


def prepare_gemm(inputs: BenchmarkInputs, use_fast_accum: bool = False) -> Implementation:
    ops, x, x_scale = _load_ops(inputs.n, inputs.k), inputs.x, inputs.x_scale
    if inputs.w_kind == "tensor":
        return Implementation(lambda w, w_scale: partial(ops.f8f8bf16, x, w, x_scale * w_scale, use_fast_accum))
    if inputs.w_kind == "row":
        gemm = partial(ops.f8f8bf16_rowwise, use_fast_accum=use_fast_accum)
        return Implementation(lambda w, w_scale: partial(gemm, x, w, x_scale.flatten(), w_scale.flatten()))
    if inputs.m % 4 or inputs.n % SCALE_BLOCK or inputs.k % SCALE_BLOCK:
        raise ValueError("requires N and K to be multiples of the scale block, and M a multiple of 4")
    x_scale = x_scale.T.contiguous()
    return Implementation(lambda w, w_scale: partial(ops.f8f8bf16_groupwise, x, w, x_scale, w_scale.T.contiguous()))


def prepare_grouped_gemm(inputs: BenchmarkInputs) -> Implementation:
    ops, x = _load_ops(inputs.n, inputs.k), inputs.x
    group_sizes = inputs.make_device_tensor(inputs.group_sizes, torch.int64)
    if inputs.w_kind == "row":
        gemm, x_scale = ops.f8f8bf16_rowwise_grouped_stacked, inputs.x_scale.flatten()
        return Implementation(lambda w, w_scale: partial(gemm, x, w, x_scale, w_scale.flatten(1), group_sizes))
    # Each group's scales have K outermost.
    group_scales = inputs.x_scale.split(inputs.group_sizes)
    x_scale = torch.cat([scale.T.flatten() for scale in group_scales]).view(inputs.m, -1)
    return Implementation(
        lambda w, w_scale: partial(ops.f8f8bf16_groupwise_grouped, x, w, x_scale, w_scale.mT.contiguous(), group_sizes)
    )


def prepare_batched_gemm(inputs: BenchmarkInputs) -> Implementation:
    """This kernel has only fast accumulation."""
    gemm = _load_ops(inputs.n, inputs.k).f8f8bf16_rowwise_batched
    if inputs.w_kind != "row":
        raise ValueError("requires row scales")
    x_scale = inputs.x_scale.flatten(1)
    return Implementation(lambda w, w_scale: partial(gemm, inputs.x, w, x_scale, w_scale.flatten(1)))


def prepare_linear(w: Tensor, w_scale: Tensor, kind: ScaleKind, use_fast_accum: bool = False) -> LinearLayer:
    """Row scales only."""
    gemm, quantize, w_scale = _load_ops(*w.shape).f8f8bf16_rowwise, load_quantizers()["row"], w_scale.flatten()

    def run_linear(x: Tensor) -> Tensor:
        x, x_scale = quantize(x)
        return gemm(x, w, x_scale, w_scale, None, use_fast_accum)

    return run_linear


def _load_ops(n: int, k: int) -> Any:
    """MSLK launches some unsupported shapes, and the resulting fault invalidates the CUDA context."""
    import_module("mslk.gemm")
    if n % 8 or k % 16:
        raise ValueError("requires N to be a multiple of 8, and K a multiple of 16")
    return torch.ops.mslk
