"""DeepGEMM, which has only block scales on Hopper."""

from functools import cache, partial
from importlib import import_module
from itertools import accumulate
from typing import Any

import torch

from jitgemm.bench.inputs import BenchmarkInputs
from jitgemm.bench.peers.interface import Implementation, copy_column_major
from jitgemm.problem.gemm import round_up


def prepare_gemm(inputs: BenchmarkInputs) -> Implementation:
    gemm = partial(load_deepgemm().fp8_gemm_nt, compiled_dims="nk")
    x, out = (inputs.x, copy_column_major(inputs.x_scale)), inputs.x_bf16.new_empty(inputs.m, inputs.n)
    return Implementation(lambda w, w_scale: partial(gemm, x, (w, w_scale), out), lambda _: out)


def prepare_contiguous_gemm(inputs: BenchmarkInputs) -> Implementation:
    gemm = load_deepgemm().m_grouped_fp8_gemm_nt_contiguous
    padded_sizes = [round_up(size, 128) for size in inputs.group_sizes]
    x, x_scale, row_indices = _pad_groups(inputs, padded_sizes)
    group_indices = [
        group if row < inputs.group_sizes[group] else -1
        for group, size in enumerate(padded_sizes)
        for row in range(size)
    ]
    operand, layout = (x, copy_column_major(x_scale)), inputs.make_device_tensor(group_indices)
    out = inputs.x_bf16.new_empty(len(x), inputs.n)
    return Implementation(
        lambda w, w_scale: partial(gemm, operand, (w, w_scale), out, layout), lambda _: out[row_indices]
    )


def prepare_masked_gemm(inputs: BenchmarkInputs) -> Implementation:
    gemm = load_deepgemm().fp8_m_grouped_gemm_nt_masked
    padded_shape = len(inputs.group_sizes), round_up(max(inputs.group_sizes), 128)
    x, x_scale, row_indices = _pad_groups(inputs, [padded_shape[1]] * padded_shape[0])
    operand = x.unflatten(0, padded_shape), copy_column_major(x_scale.unflatten(0, padded_shape))
    out, group_sizes = inputs.x_bf16.new_empty(*padded_shape, inputs.n), inputs.make_device_tensor(inputs.group_sizes)
    expected_m = max(1, inputs.m // padded_shape[0])
    return Implementation(
        lambda w, w_scale: partial(gemm, operand, (w, w_scale), out, group_sizes, expected_m),
        lambda _: out.flatten(0, 1)[row_indices],
    )


@cache
def load_deepgemm() -> Any:
    """Enables programmatic dependent launch, which jitgemm uses. It is off by default, and absent in older releases."""
    module = import_module("deep_gemm")
    if hasattr(module._C, "set_pdl"):
        module._C.set_pdl(True)
    return module


def _pad_groups(inputs: BenchmarkInputs, padded_sizes: list[int]) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Pad each group of x and x_scale to its entry in `padded_sizes`. Also returns the new indices of x's rows."""
    starts = accumulate(padded_sizes, initial=0)
    padded_indices = [
        start + row for size, start in zip(inputs.group_sizes, starts, strict=False) for row in range(size)
    ]
    row_indices = inputs.make_device_tensor(padded_indices, torch.int64)
    x = torch.zeros(sum(padded_sizes), inputs.k, dtype=torch.uint8, device=row_indices.device)
    x.index_copy_(0, row_indices, inputs.x.view(torch.uint8))
    x_scale = inputs.x_scale.new_zeros(sum(padded_sizes), inputs.x_scale.shape[1])
    x_scale.index_copy_(0, row_indices, inputs.x_scale)
    return x.view(inputs.x.dtype), x_scale, row_indices
