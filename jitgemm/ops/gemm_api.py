"""The public GEMMs. They are apart from `api.py`, so that a process's first GEMM imports no other operation."""

from functools import partial

import torch

from jitgemm.ops.gemm import make_fake_gemm_output, plan_dense_gemm, plan_grouped_gemm, resolve_gemm_options
from jitgemm.ops.masked_gemm import BatchedArguments, copy_counted_rows, plan_batched_gemm
from jitgemm.ops.operation import Operation
from jitgemm.runtime.plan_cache import run_cached_plan
from jitgemm.tensors.scales import ScaleLike
from jitgemm.tensors.validation import Operands

GEMM = Operation("gemm", plan_dense_gemm, Operands, partial(make_fake_gemm_output, 2), resolve_gemm_options)
BATCHED_GEMM = Operation(
    "batched_gemm",
    plan_batched_gemm,
    BatchedArguments,
    partial(make_fake_gemm_output, 3),
    resolve_gemm_options,
    copy_to_out=copy_counted_rows,
)
GROUPED_GEMM = Operation(
    "grouped_gemm", plan_grouped_gemm, Operands, partial(make_fake_gemm_output, 3), resolve_gemm_options
)


@GEMM.declare_signature
def gemm(
    x: torch.Tensor,
    w: torch.Tensor,
    x_scale: ScaleLike = 1.0,
    w_scale: ScaleLike = 1.0,
    *,
    bias: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """`(x·x_scale) @ (w·w_scale).T + bias`, for FP8 x of [..., K] and w of [N, K].

    A scale's shape selects its granularity: tensor, row, group or block. The result is bf16 unless `out_dtype`
    or `out` specifies fp16 or fp32.
    """
    return run_cached_plan(plan_dense_gemm, (x, w, x_scale, w_scale, bias, out, None), (out_dtype,), GEMM)


@BATCHED_GEMM.declare_signature
def batched_gemm(
    x: torch.Tensor,
    w: torch.Tensor,
    x_scale: ScaleLike,
    w_scale: ScaleLike,
    *,
    bias: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    out: torch.Tensor | None = None,
    row_counts: torch.Tensor | None = None,
) -> torch.Tensor:
    """`gemm` for each pair of matrices in x of [B, M, K] and w of [B, N, K]. The bias is [N] or [B, N].

    With `row_counts`, only the first `row_counts[b]` rows of matrix b are computed. The counts stay on the device and
    are clamped to [0, M]. The other rows of `out` keep their values; without `out`, they are zero.
    """
    return run_cached_plan(
        plan_batched_gemm, (x, w, x_scale, w_scale, bias, out, row_counts), (out_dtype,), BATCHED_GEMM
    )


@GROUPED_GEMM.declare_signature
def grouped_gemm(
    x: torch.Tensor,
    w: torch.Tensor,
    x_scale: ScaleLike,
    w_scale: ScaleLike,
    group_sizes: torch.Tensor,
    *,
    out_dtype: torch.dtype | None = None,
    out: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
) -> torch.Tensor:
    """Multiply the next `group_sizes[g]` rows of x [M, K] by each matrix of w [G, N, K], in one launch.

    The sizes stay on the device. Rows past their sum are zero in the result, a negative size counts as 0, and groups
    are truncated at row M. The bias is [N] or [G, N].
    """
    return run_cached_plan(
        plan_grouped_gemm, (x, w, x_scale, w_scale, bias, out, group_sizes), (out_dtype,), GROUPED_GEMM
    )
