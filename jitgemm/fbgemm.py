"""Replacements for the FP8 operations of `torch.ops.fbgemm`, with the same arguments, scale layouts and result shapes.

`use_fast_accum` has no effect, since accumulation is always accurate. Every other unsupported option raises.
"""

import math
from typing import Any

import torch
from torch import Tensor

from jitgemm.ops.adapters import AdaptedOperation
from jitgemm.ops.api import BATCHED_GEMM, GEMM, GROUPED_GEMM, gemm, grouped_gemm, quantize_to_limit
from jitgemm.problem.gemm import SCALE_BLOCK, ScaleKind, ceil_div
from jitgemm.runtime.guards import Arguments
from jitgemm.runtime.plan_cache import run_cached_plan
from jitgemm.tensors.formats import FLOAT_DTYPES, FP8_DTYPES, SCALE_DTYPES, check_not_freed, check_tensor

_INTEGER_DTYPES = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_BF16, _FP16 = (torch.bfloat16,), (torch.float16,)  # the options of a GEMM


def f8f8bf16(XQ: Tensor, WQ: Tensor, scale: Tensor, use_fast_accum: bool = True) -> Tensor:
    """`scale` is the product of the two per-tensor scales."""
    return run_cached_plan(_PER_TENSOR.planner, (XQ, WQ, scale, 1.0, None, None, None), _BF16, _PER_TENSOR)


def f8f8bf16_tensorwise(XQ: Tensor, WQ: Tensor, scale: float, use_fast_accum: bool = True) -> Tensor:
    return gemm(XQ, WQ, float(scale))


def f8f8bf16_rowwise(
    XQ: Tensor, WQ: Tensor, x_scale: Tensor, w_scale: Tensor, bias: Tensor | None = None, use_fast_accum: bool = True
) -> Tensor:
    return run_cached_plan(_ROWWISE.planner, (XQ, WQ, x_scale, w_scale, bias, None, None), _BF16, _ROWWISE)


def f8f8f16_rowwise(
    XQ: Tensor, WQ: Tensor, x_scale: Tensor, w_scale: Tensor, bias: Tensor | None = None, use_fast_accum: bool = True
) -> Tensor:
    return run_cached_plan(_ROWWISE.planner, (XQ, WQ, x_scale, w_scale, bias, None, None), _FP16, _ROWWISE)


def f8f8bf16_rowwise_out(
    XQ: Tensor,
    WQ: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    output: Tensor,
    bias: Tensor | None = None,
    use_fast_accum: bool = True,
) -> None:
    run_cached_plan(_ROWWISE.planner, (XQ, WQ, x_scale, w_scale, bias, output, None), _BF16, _ROWWISE)


def f8f8bf16_blockwise(
    XQ: Tensor, WQ: Tensor, x_scale: Tensor, w_scale: Tensor, block_m: int = 128, block_n: int = 128, block_k: int = 128
) -> Tensor:
    """The scales are [M/128, K/128] and [N/128, K/128]."""
    if (block_m, block_n, block_k) != (SCALE_BLOCK,) * 3:
        raise ValueError(f"block_m, block_n and block_k must all be 128, not {block_m}, {block_n} and {block_k}")
    if not isinstance(XQ, Tensor) or XQ.dim() != 3:
        return run_cached_plan(_BLOCKWISE.planner, (XQ, WQ, x_scale, w_scale, None, None, None), _BF16, _BLOCKWISE)
    # For an XQ of [B, S, K], `gemm` rejects block scales whose shape is also [B, S] or [B, 1].
    check_tensor("XQ", XQ, FP8_DTYPES)
    check_not_freed(XQ=XQ)
    return f8f8bf16_blockwise(XQ.flatten(0, 1), WQ, x_scale, w_scale).view(*XQ.shape[:-1], WQ.shape[0])


def f8f8bf16_groupwise(XQ: Tensor, WQ: Tensor, x_scale: Tensor, w_scale: Tensor) -> Tensor:
    """The scales have K outermost: [K/128, M] and [K/128, N/128]."""
    return run_cached_plan(_GROUPWISE.planner, (XQ, WQ, x_scale, w_scale, None, None, None), _BF16, _GROUPWISE)


def f8f8bf16_rowwise_batched(
    XQ: Tensor,
    WQ: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    bias: Tensor | None = None,
    use_fast_accum: bool = True,
    output: Tensor | None = None,
) -> Tensor:
    return run_cached_plan(_BATCHED.planner, (XQ, WQ, x_scale, w_scale, bias, output, None), _BF16, _BATCHED)


def f8f8bf16_rowwise_grouped_stacked(
    XQ: Tensor, WQ: Tensor, x_scale: Tensor, w_scale: Tensor, M_sizes: Tensor
) -> Tensor:
    return run_cached_plan(_GROUPED.planner, (XQ, WQ, x_scale, w_scale, None, None, M_sizes), _BF16, _GROUPED)


def f8f8bf16_groupwise_grouped(XQ: Tensor, WQ: Tensor, x_scale: Tensor, w_scale: Tensor, M_sizes: Tensor) -> Tensor:
    """`w_scale` is [G, K/128, N/128]. `x_scale` concatenates one [K/128, M_sizes[g]] matrix per group."""
    m, n, k = _get_gemm_sizes(XQ, WQ, 3)
    _check_layout("w_scale", w_scale, "[G, K/128, N/128]", WQ.shape[0], _count_blocks(k), _count_blocks(n))
    check_tensor("M_sizes", M_sizes, (torch.int64, torch.int32))
    if M_sizes.shape != WQ.shape[:1] or not M_sizes.numel():
        raise ValueError(f"M_sizes has shape {list(M_sizes.shape)}, but WQ holds {WQ.shape[0]} groups")
    check_not_freed(x_scale=x_scale, M_sizes=M_sizes)
    x_scale = _gather_row_scales(
        _flatten_scale("x_scale", x_scale, m * _count_blocks(k)).float(), M_sizes, m, _count_blocks(k)
    )
    return grouped_gemm(XQ, WQ, x_scale, w_scale.mT, M_sizes)


def quantize_fp8_per_tensor(
    input: Tensor, bs: Tensor | None = None, scale_ub: Tensor | None = None, stochastic_rounding: bool = False
) -> list[Tensor]:
    _reject_unsupported_options(bs, stochastic_rounding)
    return list(_quantize_full_range(input, "tensor", scale_ub))


def quantize_fp8_per_row(
    input: Tensor,
    bs: Tensor | None = None,
    scale_ub: Tensor | None = None,
    output_dtype: torch.dtype | None = None,
    stochastic_rounding: bool = False,
) -> list[Tensor]:
    _reject_unsupported_options(bs, stochastic_rounding)
    q, scale = _quantize_full_range(input, "row", scale_ub, dtype=output_dtype)
    return [q, scale.view(-1)]


def quantize_fp8_per_col(input: Tensor, bs: Tensor | None = None, scale_ub: Tensor | None = None) -> list[Tensor]:
    """One scale for each index of the last dimension, in a tensor of `input.shape[1:]`."""
    _reject_unsupported_options(bs)
    check_tensor("input", input, FLOAT_DTYPES)
    if input.dim() < 2:
        raise ValueError(f"input must have at least two dimensions, but it is {list(input.shape)}")
    check_not_freed(input=input)
    q, scale = _quantize_full_range(input.flatten(0, -2).t().contiguous(), "row", scale_ub)
    return [q.t().contiguous().view(input.shape), scale.squeeze(-1).expand(input.shape[1:]).contiguous()]


def get_fp8_per_tensor_scale(input: Tensor, bs: Tensor | None = None, scale_ub: Tensor | None = None) -> Tensor:
    return quantize_fp8_per_tensor(input, bs, scale_ub)[1].view(1)


def quantize_fp8_per_tensor_fixed_scale(
    input: Tensor,
    scale: Tensor,
    bs: Tensor | None = None,
    stochatic_rounding: bool = False,  # FBGEMM's spelling
) -> Tensor:
    _reject_unsupported_options(bs, stochatic_rounding)
    return _quantize_full_range(input, "tensor", None, scale)[0]


def _quantize_full_range(
    x: Tensor, per: ScaleKind, scale_ub: Tensor | None, scale: Tensor | None = None, dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    check_tensor("input", x, FLOAT_DTYPES)
    if isinstance(scale_ub, Tensor) and scale_ub.dtype in _INTEGER_DTYPES:
        check_not_freed(scale_ub=scale_ub)
        scale_ub = scale_ub.float()
    return quantize_to_limit(x, scale, scale_ub, per, dtype, full_range=True)


def _reject_unsupported_options(bs: Any, stochastic_rounding: bool = False) -> None:
    if bs is not None:
        raise ValueError("bs is not supported; pass None, and slice the input or fill its unused rows with zeros")
    if stochastic_rounding:
        raise ValueError("stochastic rounding is not supported; values are rounded to the nearest")


def _get_gemm_sizes(x: Tensor, w: Tensor, w_rank: int) -> tuple[int, int, int]:
    """Validate XQ and WQ. Return M (the row count over all leading dimensions), N and K."""
    check_tensor("XQ", x, FP8_DTYPES)
    check_tensor("WQ", w, FP8_DTYPES)
    if w.dim() != w_rank or x.shape[-1:] != w.shape[-1:]:
        expected = "[N, K]" if w_rank == 2 else "[G, N, K]"
        raise ValueError(f"XQ must be [..., K] and WQ {expected}, but they are {list(x.shape)} and {list(w.shape)}")
    return math.prod(x.shape[:-1]), w.shape[-2], w.shape[-1]


def _count_blocks(size: int) -> int:
    return ceil_div(size, SCALE_BLOCK)


def _adapt_per_tensor(x: Tensor, w: Tensor, scale: Tensor, *others: Any) -> Arguments:
    return x, w, _flatten_scale("scale", scale, 1), *others


def _adapt_rowwise(x: Tensor, w: Tensor, x_scale: Tensor, w_scale: Tensor, *others: Any) -> Arguments:
    m, n, _ = _get_gemm_sizes(x, w, 2)
    return x, w, _flatten_scale("x_scale", x_scale, m), _flatten_scale("w_scale", w_scale, n), *others


def _adapt_blockwise(x: Tensor, w: Tensor, x_scale: Tensor, w_scale: Tensor, *others: Any) -> Arguments:
    m, n, k = _get_gemm_sizes(x, w, 2)
    _check_layout("x_scale", x_scale, "[M/128, K/128]", _count_blocks(m), _count_blocks(k))
    _check_layout("w_scale", w_scale, "[N/128, K/128]", _count_blocks(n), _count_blocks(k))
    return x, w, x_scale, w_scale, *others


def _adapt_groupwise(x: Tensor, w: Tensor, x_scale: Tensor, w_scale: Tensor, *others: Any) -> Arguments:
    m, n, k = _get_gemm_sizes(x, w, 2)
    _check_layout("x_scale", x_scale, "[K/128, M]", _count_blocks(k), m)
    _check_layout("w_scale", w_scale, "[K/128, N/128]", _count_blocks(k), _count_blocks(n))
    return x, w, x_scale.t(), w_scale.t(), *others


def _adapt_stacked(x: Tensor, w: Tensor, x_scale: Tensor, w_scale: Tensor, *others: Any) -> Arguments:
    m, n, _ = _get_gemm_sizes(x, w, 3)
    x_scale = _flatten_scale("x_scale", x_scale, m).view(x.shape[:-1])
    return x, w, x_scale, _flatten_scale("w_scale", w_scale, w.shape[0] * n).view(w.shape[:-1]), *others


_PER_TENSOR = AdaptedOperation(GEMM, _adapt_per_tensor)
_ROWWISE = AdaptedOperation(GEMM, _adapt_rowwise)
_BLOCKWISE = AdaptedOperation(GEMM, _adapt_blockwise)
_GROUPWISE = AdaptedOperation(GEMM, _adapt_groupwise)
_BATCHED = AdaptedOperation(BATCHED_GEMM, _adapt_stacked)
_GROUPED = AdaptedOperation(GROUPED_GEMM, _adapt_stacked)


def _flatten_scale(name: str, scale: Tensor, count: int) -> Tensor:
    """FBGEMM reads these scales as a flat array, regardless of their shape."""
    check_tensor(name, scale, SCALE_DTYPES)
    if scale.numel() != count:
        raise ValueError(f"{name} has shape {list(scale.shape)}, but it must hold {count} values")
    if scale.dim() == 1:
        return scale
    if not scale.is_contiguous():  # reshape may copy it
        check_not_freed(**{name: scale})
    return scale.reshape(count)


def _check_layout(name: str, scale: Tensor, layout: str, *shape: int) -> None:
    check_tensor(name, scale, SCALE_DTYPES)
    if scale.shape != shape:
        raise ValueError(f"{name} has shape {list(scale.shape)}, but it must be {layout}, which is {list(shape)}")


def _gather_row_scales(scales: Tensor, sizes: Tensor, row_count: int, width: int) -> Tensor:
    """Gather consecutive [width, group size] matrices into [row_count, width], without a host synchronization."""
    sizes = sizes.clamp(0, row_count)  # prevents overflow in the cumulative sum
    ends, row = sizes.cumsum(0), torch.arange(row_count, device=scales.device)
    group = torch.searchsorted(ends[:-1], row, right=True)
    start = (ends - sizes)[group]
    size = ends[group].clamp(max=row_count) - start  # a group is truncated at the last row
    indices = (start * (width - 1) + row)[:, None] + size[:, None] * torch.arange(width, device=scales.device)
    return scales[indices.clamp(0, row_count * width - 1)]  # rows past the last group ignore their scales
