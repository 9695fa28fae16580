"""A drop-in replacement for `torch._scaled_mm`."""

from typing import Any

import torch

from jitgemm.ops.adapters import AdaptedOperation
from jitgemm.ops.api import GEMM, quantize_to_limit
from jitgemm.runtime.guards import Arguments
from jitgemm.runtime.plan_cache import run_cached_plan
from jitgemm.tensors.formats import FP8_DTYPES, check_not_freed, check_tensor


def scaled_mm(
    input: torch.Tensor,
    mat2: torch.Tensor,
    scale_a: torch.Tensor,
    scale_b: torch.Tensor,
    bias: torch.Tensor | None = None,
    scale_result: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
    *,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Multiply `input` [M, K] by `mat2` [K, N], whose scale is one value, [1, N] or [K/128, N/128].

    As in torch, the result is FP8 unless `out_dtype` or `out` specifies another dtype, and `scale_result` does
    not apply to a wider dtype. `use_fast_accum` has no effect.
    """
    dtype = out_dtype or getattr(input if out is None else out, "dtype", None)
    if dtype not in FP8_DTYPES:
        return run_cached_plan(_GEMM.planner, (input, mat2, scale_a, scale_b, bias, out, None), (dtype,), _GEMM)

    _check_matrices(input, mat2)
    if scale_result is not None:
        raise ValueError(
            "scale_result is not supported, since torch's backends disagree on its meaning; "
            "use out_dtype=torch.float32 and pass the result to jitgemm.quantize with scale="
        )
    shape = [input.shape[0], mat2.shape[1]]
    if out is not None and (out.dtype != dtype or list(out.shape) != shape):
        raise ValueError(f"out is {out.dtype} of shape {list(out.shape)}, but the result is {dtype} of shape {shape}")
    check_not_freed(out=out)
    fp32_result = scaled_mm(input, mat2, scale_a, scale_b, bias, out_dtype=torch.float32)
    result, _ = quantize_to_limit(fp32_result, 1.0, None, "tensor", dtype, full_range=True)
    return result if out is None else out.copy_(result)


def _check_matrices(input: torch.Tensor, mat2: torch.Tensor) -> None:
    check_tensor("input", input, FP8_DTYPES)
    check_tensor("mat2", mat2, FP8_DTYPES)
    if input.dim() != 2 or mat2.dim() != 2 or input.shape[1] != mat2.shape[0]:
        raise ValueError(f"input must be [M, K] and mat2 [K, N], but they are {[*input.shape]} and {[*mat2.shape]}")


def _transpose_weight(input: torch.Tensor, mat2: torch.Tensor, scale_a: Any, scale_b: Any, *others: Any) -> Arguments:
    _check_matrices(input, mat2)
    w_scale = scale_b.t() if isinstance(scale_b, torch.Tensor) and scale_b.dim() == 2 else scale_b
    return input, mat2.t(), scale_a, w_scale, *others


_GEMM = AdaptedOperation(GEMM, _transpose_weight)
