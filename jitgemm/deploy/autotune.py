"""Autotuning: benchmark the candidate instances for a shape on this GPU and store the fastest."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch

from jitgemm.cache import tuning_records
from jitgemm.errors import DeviceError
from jitgemm.jit import binaries
from jitgemm.ops import linear
from jitgemm.ops.gemm import bind_with_instance
from jitgemm.planner.fusion import UnquantizedInput, list_bucket_plans, make_fused_plan, make_fusion_tuning_key
from jitgemm.planner.overrides import load_planner_overrides
from jitgemm.planner.selection import Plan, make_plan, make_tuning_key, rank_instances, select_plan
from jitgemm.problem.gemm import GemmProblem
from jitgemm.runtime import self_test
from jitgemm.runtime.timing import get_rotation_count
from jitgemm.tensors.devices import DeviceContext
from jitgemm.tensors.preshuffle import get_kernel_operand

type Timer = Callable[[Sequence[Callable[[], object]]], float]  # returns the microseconds per call

MIN_SPEEDUP = 1.01  # a smaller speedup is measurement noise, so the cost model's instance is kept


@dataclass(frozen=True)
class TuningResult:
    problem: GemmProblem
    predicted_instance: str  # the instance that the cost model ranks first
    best_instance: str
    microseconds: dict[str, float]  # of each candidate with a correct result
    rejected: dict[str, float]  # the maximum row error of each incorrect candidate
    linear_microseconds: dict[int, dict[str, float]] = field(default_factory=dict)  # by M, then "fused" or "separate"

    def as_dict(self) -> dict[str, Any]:
        problem = self.problem
        shape = {"m": problem.m, "n": problem.n, "k": problem.k, "mode": problem.mode, "groups": problem.groups}
        times = {"microseconds": self.microseconds, "rejected": list(self.rejected), "linear": self.linear_microseconds}
        return shape | {"modelled": self.predicted_instance, "winner": self.best_instance} | times

    def __str__(self) -> str:
        problem, best_microseconds = self.problem, self.microseconds[self.best_instance]
        lines = [f"{problem.label}: {self.best_instance}, {best_microseconds:.1f} µs"]
        if self.predicted_instance != self.best_instance and self.predicted_instance in self.microseconds:
            lines[0] += f", instead of {self.predicted_instance} at {self.microseconds[self.predicted_instance]:.1f} µs"
        lines += [
            f"  linear at M = {m}: {times['fused']:.1f} µs fused, {times['separate']:.1f} µs separate"
            for m, times in self.linear_microseconds.items()
        ]
        lines += [f"  rejected {name}: the maximum row error is {error:.3g}" for name, error in self.rejected.items()]
        return "\n".join(lines)


def tune_problems(
    device_context: DeviceContext, problems: Iterable[GemmProblem], timer: Timer, max_candidates: int
) -> Iterator[TuningResult]:
    """Store each result immediately, so that an interrupted run keeps its completed shapes."""
    for key, plans in build_candidates(device_context, problems, max_candidates).items():
        result = _benchmark_candidates(device_context, plans, timer)
        best_plan = next(plan for plan in plans if plan.instance.name == result.best_instance)
        records, linear_microseconds = {key: result.best_instance}, {}
        for plan in list_bucket_plans(best_plan):
            if times := _benchmark_linear(device_context, plan, timer):
                is_separate_faster = times["fused"] > MIN_SPEEDUP * times["separate"]  # fusion also saves host time
                records[make_fusion_tuning_key(plan)] = "separate" if is_separate_faster else "fused"
                linear_microseconds[plan.problem.m] = times
        tuning_records.store_tuning_results(records)
        yield replace(result, linear_microseconds=linear_microseconds)


def build_candidates(
    device_context: DeviceContext, problems: Iterable[GemmProblem], max_candidates: int
) -> dict[str, list[Plan]]:
    """The plans to time, by tuning key, with their kernels compiled in parallel."""
    batch_invariant = load_planner_overrides().batch_invariant
    problems = (problem._replace(batch_invariant=batch_invariant) for problem in problems)
    plans_by_key = {
        make_tuning_key(problem, device_context.gpu_spec): _list_candidate_plans(
            device_context, problem, max_candidates
        )
        for problem in problems
    }
    binaries.compile_kernels(kernel for plans in plans_by_key.values() for plan in plans for kernel in plan.kernels)
    return plans_by_key


def _list_candidate_plans(device_context: DeviceContext, problem: GemmProblem, max_candidates: int) -> list[Plan]:
    overrides = load_planner_overrides()
    copied_problem = select_plan(problem, device_context.gpu_spec, overrides).problem
    ranked_instances = rank_instances(copied_problem, device_context.gpu_spec, overrides.banned)
    return [make_plan(instance, problem, device_context.gpu_spec) for instance in ranked_instances[:max_candidates]]


def _benchmark_candidates(device_context: DeviceContext, plans: list[Plan], timer: Timer) -> TuningResult:
    problem = plans[0].problem
    operands = self_test.make_random_operands(device_context, problem, problem.m, problem.n, problem.groups)
    out = torch.empty(*operands.x.shape[:-1], problem.n, dtype=torch.bfloat16, device=device_context.device)
    rotated_operands = [operands._replace(w=w, out=out) for w in _make_rotated_weights(operands.w)]

    microseconds, rejected = {}, {}
    for plan in plans:
        error = self_test.measure_max_row_error(device_context, plan, operands)
        if error <= self_test.MAX_ROW_ERROR:
            bound_call = bind_with_instance(plan.instance, rotated_operands[0])
            microseconds[plan.instance.name] = timer(
                [partial(bound_call, *arguments) for arguments in rotated_operands]
            )
        else:
            rejected[plan.instance.name] = error
    if not microseconds:
        raise DeviceError(
            f"every candidate for {problem.label} produced an incorrect result on this GPU "
            f"({', '.join(rejected)}); run `jitgemm doctor`, and try another compiler"
        )
    top_ranked, fastest = next(iter(microseconds)), min(microseconds, key=microseconds.__getitem__)
    best_instance = fastest if microseconds[top_ranked] > MIN_SPEEDUP * microseconds[fastest] else top_ranked
    return TuningResult(problem, plans[0].instance.name, best_instance, microseconds, rejected)


def _benchmark_linear(device_context: DeviceContext, plan: Plan, timer: Timer) -> dict[str, float]:
    """Time `linear` on `plan`'s instance with and without fusion. Return nothing if no fused kernel is usable."""
    problem, fused_plan = plan.problem, make_fused_plan(plan, UnquantizedInput(plan.problem.x))
    if fused_plan is None or fused_plan.kernel in load_planner_overrides().banned:
        return {}
    operands = self_test.make_random_operands(device_context, problem, problem.m, problem.n, problem.groups)
    if not self_test.measure_max_row_error(device_context, fused_plan, operands) <= self_test.MAX_ROW_ERROR:
        raise DeviceError(
            f"{fused_plan.kernel} produced an incorrect result on this GPU; run: jitgemm ban {fused_plan.kernel}"
        )
    x = operands.x.to(getattr(torch, problem.out_dtype))
    rotated_arguments = [
        linear.LinearArguments(x, w, operands.w_scale, None, None, None, None)
        for w in _make_rotated_weights(operands.w)
    ]
    microseconds = {}
    for name in ("fused", "separate"):
        bound_call = linear.bind_with_instance(device_context, plan.instance, rotated_arguments[0], name == "fused")
        microseconds[name] = timer([partial(bound_call, *arguments) for arguments in rotated_arguments])
    return microseconds


def _make_rotated_weights(w: torch.Tensor) -> list[torch.Tensor]:
    return [get_kernel_operand(w.clone()) for _ in range(get_rotation_count(w))]
