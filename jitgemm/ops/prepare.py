"""Loads every kernel that a weight can need, before serving or graph capture."""

from typing import Literal

import torch

from jitgemm import settings
from jitgemm.jit import binaries
from jitgemm.ops.gemm import check_format
from jitgemm.ops.moe import prepare_moe
from jitgemm.planner.fusion import list_linear_plans
from jitgemm.planner.overrides import load_planner_overrides
from jitgemm.planner.selection import M_BUCKETS, resolve_weight_layout, select_plan
from jitgemm.problem import quantizers
from jitgemm.problem.gemm import Mode, ScaleKind, get_scale_shape
from jitgemm.runtime import launcher, loader, plan_loading
from jitgemm.tensors.devices import get_device_context
from jitgemm.tensors.formats import FP8_DTYPES, QUANTIZE_HINT, check_tensor
from jitgemm.tensors.preshuffle import PreshuffledWeight, get_kernel_operand
from jitgemm.tensors.scales import ScaleLike, is_scaled_along_k
from jitgemm.tensors.validation import Operands, check_gemm


def prepare(
    w: torch.Tensor,
    w_scale: ScaleLike = 1.0,
    *,
    bias: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    mode: Mode | Literal["moe"] | None = None,
) -> list[str]:
    """Load the kernels for `w` at every M and the quantizers, compiling any that are missing. Return their names.

    A weight of [G, N, K] is prepared for `grouped_gemm`, or with mode="batched" for `batched_gemm`. With
    mode="moe", `w` is the `w_gate_up` of a `fused_moe` layer.
    """
    check_tensor("w", w, FP8_DTYPES, QUANTIZE_HINT)
    if w.dim() not in (2, 3):
        raise ValueError(f"w must be [N, K] or [G, N, K], but it is {list(w.shape)}")
    if isinstance(w, PreshuffledWeight):
        w = get_kernel_operand(w) if w.has_whole_matrices() else w.unshuffle()
    if mode == "moe":
        return prepare_moe(w, w_scale)
    mode = mode or ("dense" if w.dim() == 2 else "grouped")
    if mode not in ("dense", "batched", "grouped"):
        raise ValueError(f'mode must be "dense", "batched", "grouped" or "moe", not {mode!r}')
    operands = _make_single_row_operands(w, w_scale, mode)._replace(bias=bias)
    signature = check_gemm(mode, operands, out_dtype)
    device_context = get_device_context(w.device)
    if device_context is None or signature.is_empty:
        return []
    check_format(device_context, w.dtype)

    with device_context.make_current():
        _, problem = launcher.make_views_and_problem(signature, operands)
        overrides = load_planner_overrides()
        problem = resolve_weight_layout(problem, device_context.gpu_spec.target, overrides.banned)
        bucket_plans = (select_plan(problem._replace(m=m), device_context.gpu_spec, overrides) for m in M_BUCKETS)
        plans = {plan.kernels: plan for selected in bucket_plans for plan in list_linear_plans(selected, overrides)}
        quantizer_kernels = quantizers.list_kernels(device_context.gpu_spec.target)
        kernels = list(dict.fromkeys([*(kernel for group in plans for kernel in group), *quantizer_kernels]))
        if settings.get_settings().on_miss != "error":
            binaries.compile_kernels([kernel for kernel in kernels if not loader.is_loaded(device_context, kernel)])
        for plan in plans.values():
            plan_loading.load_plan(device_context, plan)
        for kernel in quantizer_kernels:
            loader.load_kernel(device_context, kernel)
    return [kernel.name for kernel in kernels]


def _make_single_row_operands(w: torch.Tensor, w_scale: ScaleLike, mode: Mode) -> Operands:
    groups, k = w.shape[0], w.shape[-1]
    x_scale_kind: ScaleKind = "group" if is_scaled_along_k(w, w_scale) else "row"
    batch_shape = (groups,) if mode == "batched" else ()
    x_scale = w.new_empty((*batch_shape, *get_scale_shape(x_scale_kind, 1, k)), dtype=torch.float32)
    group_sizes = w.new_empty(groups, dtype=torch.int32) if mode == "grouped" else None
    return Operands(w.new_empty(*batch_shape, 1, k), w, x_scale, w_scale, group_sizes=group_sizes)
