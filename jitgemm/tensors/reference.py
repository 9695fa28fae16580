"""The operations in plain torch: the CPU path, and the reference that kernels are tested against."""

import math

import torch

from jitgemm.problem.gemm import SCALE_BLOCK, ScaleKind, get_scale_shape
from jitgemm.tensors.formats import FLOAT_DTYPES, FP8_DTYPES, check_dtype, check_tensor
from jitgemm.tensors.scales import (
    ScaleGranularity,
    ScaleLike,
    check_unambiguous,
    expand_block_rows,
    infer_scale_granularities,
    view_scale_as_batch,
)
from jitgemm.tensors.validation import check_storage_and_devices
from jitgemm.tensors.views import BatchedViews

_MAX_CHUNK_ELEMENTS = 1 << 26  # all experts, dequantized together, may not fit in memory
_MIN_AMAX = 1 / 512  # as in kernel_src/quantize_scales.h


def check_dequantize(q: torch.Tensor, scale: ScaleLike, dtype: torch.dtype) -> tuple[ScaleGranularity, tuple[int, ...]]:
    """Return the granularity of `scale`, and q's shape as the [matrix_count, row_count, K] that it applies to."""
    check_tensor("q", q, FP8_DTYPES)
    check_dtype("dtype", dtype, (*FLOAT_DTYPES, torch.float64))
    check_storage_and_devices(q=q, scale=scale)
    shape: tuple[int, ...] = tuple(q.shape) or (1,)
    per_matrix = False
    if q.dim() == 3 and isinstance(scale, torch.Tensor):
        per_matrix = scale.shape in [(shape[0], *ones) for ones in ((), (1,), (1, 1))]
        check_unambiguous("scale", scale, "q", shape)
    granularity = infer_scale_granularities("scale", scale, shape, stacked=per_matrix)[0]
    return granularity, shape if per_matrix else (1, math.prod(shape[:-1]), shape[-1])


def dequantize(q: torch.Tensor, scale: ScaleLike, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    granularity, shape = check_dequantize(q, scale, dtype)
    kind = granularity.kind
    if isinstance(scale, torch.Tensor):
        scale, kind = view_scale_as_batch(scale, granularity, *shape)
    values = apply_scale(q.reshape(shape), scale, kind, torch.promote_types(dtype, torch.float32))
    return values.reshape(q.shape).to(dtype)


def compute_gemm(batched: BatchedViews, dtype: torch.dtype) -> torch.Tensor:
    """Return the GEMM's result as [batches, M, N], computed in `dtype`."""
    x, w, x_scale, w_scale, bias, _, group_sizes = batched.operands
    x = apply_scale(x, x_scale, batched.x_kind, dtype)

    def dequantize_weights(groups: slice) -> torch.Tensor:
        return apply_scale(
            w[groups], w_scale[groups] if isinstance(w_scale, torch.Tensor) else w_scale, batched.w_kind, dtype
        )

    with torch.autocast(x.device.type, enabled=False):
        if group_sizes is None:
            chunk_size = max(1, _MAX_CHUNK_ELEMENTS // w[0].numel())
            chunks = [
                x[index : index + chunk_size] @ dequantize_weights(slice(index, index + chunk_size)).mT
                for index in range(0, len(w), chunk_size)
            ]
            result = torch.cat(chunks) if len(chunks) > 1 else chunks[0]  # cat would copy a single chunk
            return result if bias is None else result + bias.to(dtype)
        result, start = x.new_zeros(1, x.shape[1], w.shape[1]), 0
        for group, size in enumerate(group_sizes.tolist()):
            end = min(start + max(size, 0), x.shape[1])
            if end > start:
                result[:, start:end] = x[:, start:end] @ dequantize_weights(slice(group, group + 1)).mT
                if bias is not None:
                    result[:, start:end] += bias[group if len(bias) > 1 else 0].to(dtype)
            start = end
    return result


def compute_scales(x: torch.Tensor, per: ScaleKind, limit: int, scale_ub: ScaleLike) -> torch.Tensor:
    """Return the scales of x [matrix_count, row_count, K] as [matrix_count, height, width]."""
    matrix_count, row_count, k = x.shape
    height, width = get_scale_shape(per, row_count, k)
    block_rows = {"tensor": max(row_count, 1), "block": SCALE_BLOCK}.get(per, 1)
    block_columns = SCALE_BLOCK if per in ("group", "block") else max(k, 1)
    magnitudes = x.new_zeros(matrix_count, height * block_rows, width * block_columns, dtype=torch.float32)
    magnitudes[:, :row_count, :k] = x.abs().nan_to_num(nan=0.0, posinf=math.inf)
    amax = magnitudes.view(matrix_count, height, block_rows, width, block_columns).amax(dim=(2, 4))
    if not isinstance(scale_ub, torch.Tensor):
        scale_ub = amax.new_full((), float(scale_ub), dtype=torch.float64)  # torch rejects a value outside fp32's range
    upper_bound = scale_ub.reshape(()).float()
    # The divisor is a tensor because torch's GPU kernels multiply by the reciprocal of a Python scalar.
    return torch.fmin(amax, upper_bound).clamp(min=_MIN_AMAX) / amax.new_full((), limit)


def quantize_values(
    x: torch.Tensor, scale: torch.Tensor, per: ScaleKind, limit: int, dtype: torch.dtype
) -> torch.Tensor:
    return (x.float() / _expand_scale(scale, per, *x.shape[1:])).clamp(-limit, limit).to(dtype)


def apply_scale(q: torch.Tensor, scale: ScaleLike, kind: ScaleKind, dtype: torch.dtype) -> torch.Tensor:
    factor = _expand_scale(scale, kind, *q.shape[1:]).to(dtype) if isinstance(scale, torch.Tensor) else float(scale)
    return q.to(dtype) * factor


def _expand_scale(scale: torch.Tensor, kind: ScaleKind, row_count: int, k: int) -> torch.Tensor:
    scale = scale.float()
    if kind == "block":
        scale = expand_block_rows(scale, row_count)
    return scale.repeat_interleave(SCALE_BLOCK, dim=2)[..., :k] if kind in ("group", "block") else scale
