"""The FP8 linear operation: quantize x, then run a dense GEMM. For few rows, one kernel does both."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from jitgemm import backends, settings
from jitgemm.ops import quantize
from jitgemm.ops.gemm import check_format, make_fake_gemm_output, plan_dense_gemm
from jitgemm.ops.preshuffle import add_unshuffle_fallback
from jitgemm.planner.fusion import LINEAR_BUCKETS, UnquantizedInput, make_fused_plan, select_fused_plan_for_packed_input
from jitgemm.planner.overrides import load_planner_overrides
from jitgemm.planner.selection import Plan, make_plan
from jitgemm.problem import quantizers
from jitgemm.problem.arguments import OPERANDS
from jitgemm.problem.gemm import SCALE_BLOCK, GemmProblem, ScaleKind, check_limits, round_up
from jitgemm.problem.kernel import LaunchConfig
from jitgemm.runtime import fused_linear, launcher, loader, plan_loading
from jitgemm.runtime.guards import ArgumentRoles, Arguments, BoundCall, PointerCall, guard_out_overlap
from jitgemm.runtime.operand_copies import SCRATCH_ALIGNMENT
from jitgemm.runtime.plan_cache import run_cached_plan
from jitgemm.runtime.shared_plans import SharedPlan, call_with_pointers, make_shared_plan
from jitgemm.tensors import views
from jitgemm.tensors.devices import DeviceContext
from jitgemm.tensors.formats import FLOAT_DTYPES, FP8_DTYPES, QUANTIZE_HINT, check_tensor
from jitgemm.tensors.scales import ScaleLike, is_scaled_along_k
from jitgemm.tensors.torch_internals import increment_versions
from jitgemm.tensors.validation import GemmSignature, Operands, check_gemm, check_out_is_disjoint


class LinearArguments(NamedTuple):
    x: torch.Tensor
    w: torch.Tensor
    w_scale: ScaleLike
    bias: torch.Tensor | None
    x_scale: ScaleLike | None
    scale_ub: ScaleLike | None
    out: torch.Tensor | None

    @property
    def quantize_arguments(self) -> quantize.QuantizeArguments:
        return quantize.QuantizeArguments(self.x, self.x_scale, self.scale_ub)


class _LinearViews(NamedTuple):
    """A validated call, with its arguments in the kernels' shapes."""

    quantize_signature: quantize.QuantizeSignature
    quantize_views: tuple[torch.Tensor, Any, Any]  # x, the static scale and `scale_ub`
    signature: GemmSignature
    operands: Operands
    problem: GemmProblem

    def describe_input(self) -> UnquantizedInput:
        return fused_linear.describe_input(*self.quantize_views)

    def configure_quantizer(self, device_context: DeviceContext) -> quantize.QuantizeConfiguration:
        x_shape = self.quantize_signature.shape
        return quantize.configure_quantizer(device_context, self.quantize_signature, x_shape, self.quantize_views)


class _LinearConfiguration(NamedTuple):
    """The parts of an unfused call that depend on M or on strides."""

    quantizer_launches: tuple[LaunchConfig, ...]
    quantizer_accesses: loader.MemoryAccesses
    gemm: launcher.GemmConfiguration
    # One scratch allocation holds the quantized x, its scales and the GEMM's workspace.
    scale_offset: int
    workspace_offset: int
    scratch_shape: tuple[int]


_OUT_INDEX = LinearArguments._fields.index("out")
# x may overlap out: such a call quantizes x before the GEMM starts.
_DISJOINT_INDICES = tuple(index for index, name in enumerate(LinearArguments._fields) if name not in ("x", "out"))
_ROLES = ArgumentRoles((0, _OUT_INDEX), (0, 1, _OUT_INDEX), _OUT_INDEX, _DISJOINT_INDICES)


def check_linear(arguments: LinearArguments) -> tuple[quantize.QuantizeSignature, GemmSignature, Operands]:
    """Validate a call. The returned GEMM operands have uninitialized tensors for the quantized x and its scales."""
    x, w = arguments.x, arguments.w
    check_tensor("x", x, FLOAT_DTYPES, "use jitgemm.gemm for an x that is already quantized")
    check_tensor("w", w, FP8_DTYPES, QUANTIZE_HINT)
    if w.dim() != 2:
        raise ValueError(f"w must be [N, K], but it is {list(w.shape)}")
    per: ScaleKind = "group" if w.shape[1] > SCALE_BLOCK and is_scaled_along_k(w, arguments.w_scale) else "row"
    quantize_signature = quantize.check_quantize(arguments.quantize_arguments, per, w.dtype, scale_name="x_scale")
    check_limits(math.prod(x.shape[:-1]), *w.shape)  # before allocating tensors of that size
    q, q_scale = x.new_empty(x.shape, dtype=w.dtype), x.new_empty(quantize_signature.scale_shape, dtype=torch.float32)
    operands = Operands(q, w, q_scale, arguments.w_scale, arguments.bias, arguments.out)
    gemm_signature = check_gemm("dense", operands, x.dtype)
    check_out_is_disjoint(arguments.out, x_scale=arguments.x_scale, scale_ub=arguments.scale_ub)
    return quantize_signature, gemm_signature, operands


def check_linear_values(arguments: LinearArguments) -> None:
    quantize.check_scale_values("x_scale", arguments.x_scale, arguments.scale_ub)


def make_fake_linear_output(arguments: LinearArguments) -> torch.Tensor:
    return make_fake_gemm_output(2, arguments, arguments.x.dtype)


@add_unshuffle_fallback
def plan_linear(device_context: DeviceContext | None, arguments: Arguments) -> BoundCall:
    call = _bind_linear(device_context, LinearArguments(*arguments))
    return call if isinstance(call, SharedPlan) else guard_out_overlap(arguments, call, _OUT_INDEX, _DISJOINT_INDICES)


def bind_with_instance(
    device_context: DeviceContext, instance: backends.Instance, arguments: LinearArguments, is_fused: bool
) -> BoundCall:
    """Bind `instance`, bypassing the planner's selection. No operand may need a copy."""
    call = _make_linear_views(arguments, *check_linear(arguments))
    problem = call.problem._replace(batch_invariant=settings.get_settings().batch_invariant)
    plan = _replan(make_plan(instance, problem, device_context.gpu_spec), call, is_fused)
    configuration = _configure_linear(device_context, plan, call)
    return partial(call_with_pointers, _make_binder(device_context, plan, call)(configuration))


def _bind_linear(device_context: DeviceContext | None, arguments: LinearArguments) -> BoundCall:
    quantize_signature, gemm_signature, operands = check_linear(arguments)
    if device_context is not None:
        check_format(device_context, operands.w.dtype)
    if device_context is None or gemm_signature.is_empty:
        return _bind_separate_calls(quantize_signature.per)

    call = _make_linear_views(arguments, quantize_signature, gemm_signature, operands)
    if not (
        views.are_views_of(operands, call.operands)
        and views.are_views_of(arguments.quantize_arguments, call.quantize_views)
    ) or quantize.is_column_major(call.quantize_views[0]):
        return _share_separate_calls(device_context, call, arguments)
    plan, is_stale = plan_loading.select_and_load_plan(device_context, call.problem, call.describe_input())
    if plan.copies:
        return _share_separate_calls(device_context, call, arguments)

    configuration, bind_linear = _configure_linear(device_context, plan, call), _make_binder(device_context, plan, call)
    if is_stale:
        return plan_loading.add_staleness_guard(is_stale, partial(call_with_pointers, bind_linear(configuration)))
    # If only x's layout prevented fusion, a later call with another layout needs its own plan.
    rejects_fusable_x = not plan.problem.quantization and bool(
        select_fused_plan_for_packed_input(plan, load_planner_overrides())
    )
    reconfigure = partial(_reconfigure_linear, device_context, plan, rejects_fusable_x)
    key = plan.instance, plan.kernels, rejects_fusable_x
    return make_shared_plan(
        key, call.problem.m, _ROLES, reconfigure, bind_linear, arguments, configuration, LINEAR_BUCKETS
    )


def _make_linear_views(
    arguments: LinearArguments,
    quantize_signature: quantize.QuantizeSignature,
    gemm_signature: GemmSignature,
    operands: Operands,
) -> _LinearViews:
    quantize_views = quantize_signature.make_views(*arguments.quantize_arguments)
    batched, problem = launcher.make_views_and_problem(gemm_signature, operands)
    return _LinearViews(quantize_signature, quantize_views, gemm_signature, batched.operands, problem)


def _reconfigure_linear(device_context: DeviceContext, plan: Plan, rejects_fusable_x: bool, values: Arguments) -> Any:
    arguments = LinearArguments(*values)
    call = _make_linear_views(arguments, *check_linear(arguments))
    problem = call.problem._replace(batch_invariant=plan.problem.batch_invariant)
    new_plan = _replan(make_plan(plan.instance, problem, plan.gpu_spec), call, bool(plan.problem.quantization))
    if new_plan.kernels != plan.kernels or (rejects_fusable_x and make_fused_plan(new_plan, call.describe_input())):
        raise ValueError(f"the plan for {plan.problem.label} does not support these operands")
    return _configure_linear(device_context, new_plan, call)


def _replan(plan: Plan, call: _LinearViews, is_fused: bool) -> Plan:
    """Return `plan` or its fused form. Raise ValueError if that needs copies or does not exist."""
    new_plan = make_fused_plan(plan, call.describe_input()) if is_fused else plan
    if new_plan is None or new_plan.copies:
        raise ValueError(f"{plan.instance.name} does not support these operands")
    return new_plan


def _configure_linear(device_context: DeviceContext, plan: Plan, call: _LinearViews) -> Any:
    if plan.problem.quantization:
        return fused_linear.configure_launches(
            device_context, plan, call.signature, call.operands, *call.quantize_views
        )
    quantizer = call.configure_quantizer(device_context)
    gemm = launcher.configure_gemm(device_context, plan, call.signature, call.operands)
    (scale_shape, *_), q_bytes = quantizer.scale, call.signature.m * call.signature.k
    scale_offset = round_up(q_bytes, SCRATCH_ALIGNMENT)
    workspace_offset = round_up(scale_offset + 4 * math.prod(scale_shape), SCRATCH_ALIGNMENT)
    scratch_shape = (workspace_offset + gemm.workspace_bytes,)
    return _LinearConfiguration(
        quantizer.launches, quantizer.accesses, gemm, scale_offset, workspace_offset, scratch_shape
    )


def _make_binder(device_context: DeviceContext, plan: Plan, call: _LinearViews) -> Callable[[Any], PointerCall]:
    if plan.problem.quantization:
        return fused_linear.make_binder(device_context, plan, _bind_separate_calls(call.quantize_signature.per))
    quantizer_kernels = quantize.load_quantizer(device_context, call.configure_quantizer(device_context))
    return _make_unfused_binder(device_context, plan, quantizer_kernels)


def _make_unfused_binder(
    device_context: DeviceContext, plan: Plan, quantizer_kernels: loader.LoadedKernels
) -> Callable[[_LinearConfiguration], PointerCall]:
    gemm_kernels = loader.load_kernels(device_context, plan.kernels, plan.problem)
    get_stream, allocate = device_context.make_stream_getter(), device_context.get_strided_allocator()

    def bind_linear(configuration: _LinearConfiguration) -> PointerCall:
        quantizer_launches, quantizer_accesses, gemm, scale_offset, workspace_offset, scratch_shape = configuration
        launch_quantizer = loader.bind_launches(
            device_context, quantizer_launches, quantizers.OPERANDS, quantizer_accesses, None, quantizer_kernels
        )
        launch_gemm = loader.bind_launches(device_context, gemm.launches, OPERANDS, gemm.accesses, None, gemm_kernels)
        out_allocation = gemm.out

        def launch_linear(arguments, x, w, w_scale, bias, x_scale, scale_ub, out_pointer):  # type: ignore[no-untyped-def]
            if out_pointer:
                out = arguments[_OUT_INDEX]
                increment_versions((out,))
            else:
                out = allocate(*out_allocation)
                out_pointer = out.data_ptr()
            scratch, stream = allocate(scratch_shape, (1,), torch.uint8), get_stream()
            q = scratch.data_ptr()
            q_scale, workspace = q + scale_offset, q + workspace_offset
            x_scale_value = 0.0 if x_scale else arguments[4] or 0.0
            scale_ub_value = 0.0 if scale_ub else arguments[5] or math.inf
            launch_quantizer(stream, (x, q, q_scale, x_scale, scale_ub, 0, x_scale_value, scale_ub_value))
            w_scale_value = 0.0 if w_scale else arguments[2]
            launch_gemm(stream, (q, w, q_scale, w_scale, bias, out_pointer, 0, workspace, 0.0, w_scale_value))
            return out

        return launch_linear

    return bind_linear


def _share_separate_calls(device_context: DeviceContext, call: _LinearViews, planned: Arguments) -> SharedPlan:
    """`quantize` and `gemm` have their own plans, so only the validation depends on M."""
    run_separately = _bind_separate_calls(call.quantize_signature.per)
    registry = backends.get_registry(device_context.gpu_spec.target)

    def check_call(values: Arguments) -> None:
        arguments = LinearArguments(*values)
        validated = check_linear(arguments)
        try:
            new_call = _make_linear_views(arguments, *validated)
        except ValueError:  # an argument has no view in the kernels' shapes
            return
        x = new_call.quantize_views[0]
        if not quantize.is_column_major(x) and not registry.find_required_copies(new_call.problem):
            raise ValueError("these operands need no separate calls")

    def bind_calls(_: None) -> PointerCall:
        return lambda arguments, *pointers: run_separately(*arguments)

    return make_shared_plan(
        _bind_separate_calls, call.problem.m, _ROLES, check_call, bind_calls, planned, None, LINEAR_BUCKETS
    )


def _bind_separate_calls(per: ScaleKind) -> BoundCall:
    def quantize_and_multiply(x, w, w_scale, bias, x_scale, scale_ub, out):  # type: ignore[no-untyped-def]
        q, q_scale = run_cached_plan(quantize.plan_quantize, (x, x_scale, scale_ub), (per, w.dtype, False))
        return run_cached_plan(plan_dense_gemm, Operands(q, w, q_scale, w_scale, bias, out), (x.dtype,))

    return quantize_and_multiply
