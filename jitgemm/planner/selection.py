"""Selecting an instance for a problem."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, NamedTuple

from jitgemm import backends
from jitgemm.errors import JitGemmError
from jitgemm.problem.gemm import VECTOR_BYTES, GemmProblem, Layout, ScaleFormat, make_packed_scale, round_up
from jitgemm.problem.kernel import KernelSpec, LaunchConfig
from jitgemm.targets import GpuSpec, find_nearest_gpu_spec

# Selection rounds M up to one of these values, so `warm` covers every M by iterating over them.
M_BUCKETS = (
    *range(8, 32, 8),
    *range(32, 1024, 16),
    *range(1024, 4096, 128),
    *range(4096, 8192, 256),
    *range(8192, 16384, 1024),
    *range(16384, 65537, 8192),
)


class PlannerOverrides(NamedTuple):
    """The bans, tuning results and batch invariance setting that override the cost model."""

    banned: frozenset[str] = frozenset()  # names of instances, or of kernels to ban all their instances
    tuned: Mapping[str, str] | None = None  # instance names by `make_tuning_key`
    batch_invariant: bool = False


NO_OVERRIDES = PlannerOverrides()


@dataclass(frozen=True)
class Plan:
    problem: GemmProblem  # with the layouts of the copied operands
    gpu_spec: GpuSpec
    instance: backends.Instance
    copies: dict[str, str]  # the reason for each operand that is copied
    tuned: bool = False

    @property
    def kernel(self) -> str:
        return self.kernels[0].name

    @property
    def tile(self) -> tuple[int, int, int]:
        return self.instance.tile

    @property
    def kernels(self) -> tuple[KernelSpec, ...]:
        return self.instance.list_kernels(self.problem)

    @property
    def launches(self) -> tuple[LaunchConfig, ...]:
        return self.instance.build_launches(self.problem, self.gpu_spec)


def round_up_to_bucket(m: int) -> int:
    """Return the smallest bucket that is at least `m`, or the largest bucket if there is none."""
    return M_BUCKETS[min(bisect_left(M_BUCKETS, m), len(M_BUCKETS) - 1)]


def make_tuning_key(problem: GemmProblem, gpu_spec: GpuSpec) -> str:
    shape = f"{round_up_to_bucket(problem.m)}x{problem.n}x{problem.k}{'/invariant' if problem.batch_invariant else ''}"
    family = f"{problem.scale_format}{'-preshuffled' if problem.w.is_preshuffled else ''}"
    return f"{gpu_spec.target}/{gpu_spec.compute_units}/{problem.mode}{problem.groups}/{family}/{shape}"


@cache
def find_unshuffle_reason(target: str, scale_format: ScaleFormat, banned: frozenset[str]) -> str | None:
    """Return why a GEMM with a preshuffled weight must run on a plain copy of it, or None."""
    # Every kernel has an instance with its name, and the kernel's other instances support fewer problems.
    instances = backends.list_instances(target, scale_format, "preshuffled")
    kernels = backends.list_kernels(target, scale_format, "preshuffled")
    kernel_names = {instance.name for instance in instances} & {kernel.name for kernel in kernels}
    return describe_missing_kernels(target, kernel_names, banned)


def describe_missing_kernels(target: str, kernel_names: set[str], banned: frozenset[str]) -> str | None:
    if not kernel_names:
        return f"{target} has no kernels for the preshuffled layout"
    return "every kernel for the preshuffled layout is banned" if kernel_names <= banned else None


def resolve_weight_layout(problem: GemmProblem, target: str, banned: frozenset[str]) -> GemmProblem:
    """Return the problem that an operation plans after it has unshuffled a weight that no kernel can read."""
    if problem.w.is_preshuffled and find_unshuffle_reason(target, problem.scale_format, banned):
        return problem._replace(w=Layout.make_packed(problem.n, problem.k, problem.mode != "dense"))
    return problem


def select_plan(problem: GemmProblem, gpu_spec: GpuSpec, overrides: PlannerOverrides = NO_OVERRIDES) -> Plan:
    copies = backends.get_registry(gpu_spec.target).find_required_copies(problem)
    if problem.w.is_preshuffled and (
        reason := find_unshuffle_reason(gpu_spec.target, problem.scale_format, overrides.banned)
    ):
        copies = copies | {"w": reason}
    problem = apply_copy_layouts(problem, copies)._replace(batch_invariant=overrides.batch_invariant)
    ranked_instances = rank_instances(problem, gpu_spec, overrides.banned)
    tuned_name = overrides.tuned.get(make_tuning_key(problem, gpu_spec)) if overrides.tuned else None
    instance = next((instance for instance in ranked_instances if instance.name == tuned_name), ranked_instances[0])
    return Plan(problem, gpu_spec, instance, copies, tuned=instance.name == tuned_name)


def make_plan(instance: backends.Instance, problem: GemmProblem, gpu_spec: GpuSpec) -> Plan:
    """Return the plan that runs `problem` on `instance`, bypassing selection."""
    copies = backends.get_registry(gpu_spec.target).find_required_copies(problem)
    problem = apply_copy_layouts(problem, copies)
    if reason := instance.get_unsupported_reason(problem):
        raise ValueError(f"{instance.name} cannot run {problem.label}: {reason}")
    return Plan(problem, gpu_spec, instance, copies)


def rank_instances(
    problem: GemmProblem, gpu_spec: GpuSpec, banned: frozenset[str] = frozenset()
) -> Sequence[backends.Instance]:
    """Return the candidates by ascending estimated time. `problem` has the layouts of the required copies."""
    bucketed_problem = problem._replace(m=round_up_to_bucket(problem.m))
    if ranked_instances := _rank_candidates(bucketed_problem, find_nearest_gpu_spec(gpu_spec), banned):
        return ranked_instances
    raise JitGemmError(
        f"every {gpu_spec.target} instance that supports {problem.label} is banned; "
        f"remove the ban on one of {', '.join(sorted(banned))}"
    )


@lru_cache(maxsize=4096)  # a server calls with many values of M in each bucket
def _rank_candidates(problem: GemmProblem, gpu_spec: GpuSpec, banned: frozenset[str]) -> tuple[backends.Instance, ...]:
    def filter_instances(instances: Sequence[backends.Instance]) -> list[backends.Instance]:
        return [
            instance
            for instance in instances
            if instance.get_unsupported_reason(problem) is None
            and not (banned and banned & {instance.name, *(kernel.name for kernel in instance.list_kernels(problem))})
        ]

    registry = backends.get_registry(gpu_spec.target)
    candidates = filter_instances(registry.list_candidate_instances(problem, gpu_spec.target))
    if not candidates:  # all of them are banned
        candidates = filter_instances(
            backends.list_instances(gpu_spec.target, problem.scale_format, problem.w.weight_layout)
        )
    return tuple(sorted(candidates, key=lambda instance: instance.estimate_microseconds(problem, gpu_spec)))


def apply_copy_layouts(problem: GemmProblem, copies: dict[str, str]) -> GemmProblem:
    """Return `problem` with the layout of each operand in `copies` replaced by that of its row-major, aligned copy.

    Rows of x, w and out are padded to a multiple of 16 elements, those of x and w with zeros. A copy of x's block
    scales has one row for each row of x.
    """
    if not copies:
        return problem
    m, n, k = problem.m, problem.n, problem.k
    is_batched, is_stacked = problem.mode == "batched", problem.mode != "dense"
    x_kind = "group" if problem.x_scale.kind == "block" else problem.x_scale.kind
    copy_layouts: dict[str, Any] = {
        "x": Layout.make_packed(m, round_up(k, VECTOR_BYTES), is_batched),
        "w": Layout.make_packed(n, round_up(k, VECTOR_BYTES), is_stacked),
        "out": Layout.make_packed(m, round_up(n, VECTOR_BYTES), is_batched),
        "x_scale": make_packed_scale(x_kind, m, k, is_batched),
        "w_scale": make_packed_scale(problem.w_scale.kind, n, k, is_stacked),
    }
    return problem._replace(**{name: copy_layouts[name] for name in copies})
