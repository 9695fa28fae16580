"""Selects and loads a call's plan, applying planner overrides, shape recording and background compilation."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

from jitgemm import backends, settings
from jitgemm.jit.progress import logger
from jitgemm.planner.fusion import UnquantizedInput, select_fused_plan
from jitgemm.planner.overrides import load_planner_overrides
from jitgemm.planner.selection import Plan, select_plan
from jitgemm.problem.gemm import GemmProblem, Layout
from jitgemm.runtime import loader, self_test
from jitgemm.runtime.guards import BoundCall
from jitgemm.tensors.devices import DeviceContext
from jitgemm.tensors.preshuffle import PlainWeightRequired

StalenessCheck = Callable[[], bool]


def select_and_load_plan(
    device_context: DeviceContext, problem: GemmProblem, unquantized: UnquantizedInput | None = None
) -> tuple[Plan, StalenessCheck | None]:
    """Select a plan for `problem` and load its kernels. With `unquantized`, the plan may quantize x itself.

    If `on_miss` is "background" and the kernel is still compiling, return the fallback kernel's plan and a
    predicate that becomes true when the selected kernel is usable.
    """
    current_settings = settings.get_settings()
    if current_settings.record:
        from jitgemm.runtime.recording import record_problem

        record_problem(problem)
    overrides = load_planner_overrides()
    plan, is_stale = select_plan(problem, device_context.gpu_spec, overrides), None
    if problem.w.is_preshuffled and "w" in plan.copies:
        raise PlainWeightRequired(plan.copies["w"])
    registry = backends.get_registry(device_context.gpu_spec.target)
    packed_w_problem = problem._replace(w=Layout.make_packed(problem.n, problem.k))
    if "w" in plan.copies and "w" not in registry.find_required_copies(packed_w_problem):
        _warn_avoidable_copy(problem.n, problem.k, plan.copies["w"])
    unfused_plan, plan = plan, (unquantized and select_fused_plan(plan, unquantized, overrides)) or plan
    if current_settings.on_miss == "background" and not overrides.batch_invariant:  # the fallback rounds differently
        fallback = registry.get_fallback_instance(plan.problem, device_context.gpu_spec.target)
        if fallback and fallback.name not in overrides.banned:
            is_stale = loader.load_kernel_async(device_context, plan.kernels[0])
            is_stale = is_stale or _make_capture_end_check(device_context, plan)
            plan = replace(unfused_plan, instance=fallback) if is_stale else plan
    load_plan(device_context, plan)
    return plan, is_stale


def load_plan(device_context: DeviceContext, plan: Plan) -> None:
    for kernel in plan.kernels:
        loader.load_kernel(device_context, kernel, plan.problem)
    self_test.run_self_test(device_context, plan)


def add_staleness_guard(is_stale: StalenessCheck | None, call: BoundCall) -> BoundCall:
    return call if is_stale is None else lambda *arguments: None if is_stale() else call(*arguments)


@cache
def _warn_avoidable_copy(n: int, k: int, reason: str) -> None:
    replacement = "w.clone(memory_format=torch.contiguous_format)"
    logger.warning(
        "jitgemm: a weight of %d×%d is copied at every call, because %s. Keep %s instead", n, k, reason, replacement
    )


def _make_capture_end_check(device_context: DeviceContext, plan: Plan) -> StalenessCheck | None:
    """If a compile finishes between warm-up and graph capture, the self-test cannot run until the capture ends."""
    if self_test.is_self_test_pending(device_context, plan) and device_context.is_capturing():
        return lambda: not device_context.is_capturing()
    return None
