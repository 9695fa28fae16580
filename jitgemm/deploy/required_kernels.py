"""Computes the kernels that a list of shapes requires."""

from collections import defaultdict
from collections.abc import Iterable

from jitgemm import backends
from jitgemm.planner.fusion import list_linear_plans
from jitgemm.planner.moe import list_moe_kernels
from jitgemm.planner.overrides import load_planner_overrides
from jitgemm.planner.selection import (
    M_BUCKETS,
    PlannerOverrides,
    find_unshuffle_reason,
    resolve_weight_layout,
    round_up_to_bucket,
    select_plan,
)
from jitgemm.problem import quantizers
from jitgemm.problem.gemm import GemmProblem, WeightLayout
from jitgemm.problem.kernel import KernelSpec
from jitgemm.problem.shapes import KernelFamily, MoeFamily, Shape
from jitgemm.targets import list_gpu_specs

# Enough for any single model. Shapes that need more plans would use most of the family's kernels anyway.
MAX_PLAN_COUNT = 3000

type _BucketsByWeight = dict[GemmProblem, set[int]]  # the M buckets of each weight


def list_required_kernels(shapes: Iterable[Shape | KernelFamily | MoeFamily], target: str) -> list[KernelSpec]:
    """The kernels selected for `shapes` on any GPU of `target`, and the quantizers."""
    families: dict[KernelFamily, _BucketsByWeight] = defaultdict(dict)
    complete_families: set[KernelFamily] = set()
    moe_layouts: set[WeightLayout] = set()
    for shape in shapes:
        if isinstance(shape, MoeFamily):
            moe_layouts.add(shape.weight_layout)
            continue
        if isinstance(shape, KernelFamily):
            complete_families.add(shape)
            continue
        problem = shape.make_problem(m=1)
        family = KernelFamily(problem.scale_format, weight_layout=shape.weight_layout)
        m_buckets = families[family].setdefault(problem, set())
        m_buckets.update(M_BUCKETS if shape.m is None else (round_up_to_bucket(shape.m),))
    overrides = load_planner_overrides()  # loaded even with no shapes, to reject an unknown name in a ban
    gemm_kernels = {kernel for layout in moe_layouts for kernel in list_moe_kernels(target, overrides.banned, layout)}
    for family in complete_families:
        gemm_kernels |= _list_unbanned_kernels(target, family, overrides)
        families.pop(family, None)
    for family, weights in families.items():
        gemm_kernels |= _select_family_kernels(weights, target, family, overrides)
    return [*sorted(gemm_kernels, key=lambda kernel: kernel.name), *quantizers.list_kernels(target)]


def _list_unbanned_kernels(target: str, family: KernelFamily, overrides: PlannerOverrides) -> set[KernelSpec]:
    is_plain = family.weight_layout == "plain" or find_unshuffle_reason(target, family.scale_format, overrides.banned)
    kernels = backends.list_kernels(target, family.scale_format, "plain" if is_plain else "preshuffled")
    return {kernel for kernel in kernels if kernel.name not in overrides.banned}


def _select_family_kernels(
    weights: _BucketsByWeight, target: str, family: KernelFamily, overrides: PlannerOverrides
) -> set[KernelSpec]:
    gpu_specs = list_gpu_specs(target)
    if len(gpu_specs) * sum(map(len, weights.values())) > MAX_PLAN_COUNT:
        return _list_unbanned_kernels(target, family, overrides)
    problems = (
        resolve_weight_layout(weight._replace(m=m), target, overrides.banned)
        for weight, m_buckets in weights.items()
        for m in m_buckets
    )
    return {
        kernel
        for problem in problems
        for gpu_spec in gpu_specs
        for plan in list_linear_plans(select_plan(problem, gpu_spec, overrides), overrides)
        for kernel in plan.kernels
    }
