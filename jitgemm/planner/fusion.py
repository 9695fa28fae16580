"""Deciding whether `linear` quantizes x inside the GEMM kernel.

A fused plan runs the instance that `gemm` runs, so fusion changes no bit of the result.
"""

from dataclasses import replace
from typing import Any, NamedTuple

from jitgemm import backends
from jitgemm.planner.selection import M_BUCKETS, Plan, PlannerOverrides, make_tuning_key, round_up_to_bucket
from jitgemm.problem.gemm import FLOAT_BYTES, VECTOR_BYTES, Layout, Quantization, ScaleLayout
from jitgemm.targets import find_nearest_gpu_spec

FUSED_DTYPES = ("bfloat16", "float16")
# The cost of fusion is proportional to M, so `linear` subdivides the first M bucket.
_SMALL_BUCKETS = (2, 4)
LINEAR_BUCKETS = (*_SMALL_BUCKETS, *M_BUCKETS)


class UnquantizedInput(NamedTuple):
    """The fields of a `GemmProblem` that differ if the kernel quantizes x."""

    x: Layout
    x_scale: ScaleLayout = ScaleLayout("tensor")
    quantization: Quantization = Quantization.DYNAMIC


def make_fused_plan(plan: Plan, unquantized: UnquantizedInput) -> Plan | None:
    """Return `plan` with the quantization of x inside its GEMM kernel, or None if the instance cannot do that."""
    problem, x = plan.problem, unquantized.x
    if not plan.instance.has_fused_kernel or problem.mode != "dense" or problem.out_dtype not in FUSED_DTYPES:
        return None
    x_bytes = x._replace(row_stride=x.row_stride * FLOAT_BYTES[problem.out_dtype])
    is_vectorized = x.column_stride == 1 and (x.alignment | x_bytes.row_stride | problem.k) % VECTOR_BYTES == 0
    if plan.copies or problem.m > plan.tile[0] or not is_vectorized:
        return None
    problem = problem._replace(x=x, x_scale=unquantized.x_scale, quantization=unquantized.quantization)
    if backends.get_registry(plan.gpu_spec.target).find_required_copies(problem._replace(x=x_bytes)):
        return None
    return None if plan.instance.get_unsupported_reason(problem) else replace(plan, problem=problem)


def select_fused_plan(plan: Plan, unquantized: UnquantizedInput, overrides: PlannerOverrides) -> Plan | None:
    """Return the fused plan if it is faster than the quantizer followed by `plan`, and otherwise None."""
    if not plan.instance.has_fused_kernel:
        return None
    bucket_plan = _replace_problem(plan, m=_round_up_to_linear_bucket(plan.problem.m))
    if not make_fused_plan(bucket_plan, unquantized) or not (fused_plan := make_fused_plan(plan, unquantized)):
        return None
    if any(kernel.name in overrides.banned for kernel in fused_plan.kernels):
        return None
    if tuned_choice := (overrides.tuned or {}).get(make_fusion_tuning_key(plan)):
        return fused_plan if tuned_choice == "fused" else None
    is_faster = plan.instance.prefers_fusion(bucket_plan.problem, find_nearest_gpu_spec(plan.gpu_spec))
    return fused_plan if is_faster else None


def select_fused_plan_for_packed_input(plan: Plan, overrides: PlannerOverrides) -> Plan | None:
    return select_fused_plan(plan, UnquantizedInput(Layout.make_packed(plan.problem.m, plan.problem.k)), overrides)


def list_bucket_plans(plan: Plan) -> list[Plan]:
    """Return `plan` at the largest M of each of `LINEAR_BUCKETS` that lies in its M bucket."""
    bucket = round_up_to_bucket(plan.problem.m)
    return [_replace_problem(plan, m=m) for m in ((*_SMALL_BUCKETS, bucket) if bucket == M_BUCKETS[0] else (bucket,))]


def list_linear_plans(plan: Plan, overrides: PlannerOverrides) -> list[Plan]:
    """Return `plan`, then the fused plans that `linear` can run in its place."""
    if not plan.instance.has_fused_kernel:
        return [plan]
    fused_plans = (
        select_fused_plan_for_packed_input(_replace_problem(bucket_plan, out_dtype=dtype), overrides)
        for bucket_plan in list_bucket_plans(plan)
        for dtype in FUSED_DTYPES
    )
    return [plan, *filter(None, fused_plans)]


def make_fusion_tuning_key(plan: Plan) -> str:
    """Return the key of the tuning result, "fused" or "separate", for `linear` on `plan`'s instance."""
    bucket = _round_up_to_linear_bucket(plan.problem.m)
    return f"{make_tuning_key(plan.problem, plan.gpu_spec)}/linear{bucket}/{plan.instance.name}"


def _round_up_to_linear_bucket(m: int) -> int:
    return next((bucket for bucket in _SMALL_BUCKETS if m <= bucket), round_up_to_bucket(m))


def _replace_problem(plan: Plan, **fields: Any) -> Plan:
    return replace(plan, problem=plan.problem._replace(**fields))
