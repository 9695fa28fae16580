"""Binding a plan to tensor arguments and launching it."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from jitgemm import backends, settings
from jitgemm.planner.selection import Plan, make_plan
from jitgemm.problem.arguments import OPERANDS
from jitgemm.problem.gemm import GemmProblem
from jitgemm.problem.kernel import LaunchConfig
from jitgemm.runtime import loader
from jitgemm.runtime.guards import BoundCall, PointerCall
from jitgemm.runtime.operand_copies import CopyingConfiguration, configure_copies, make_copying_binder
from jitgemm.runtime.shared_plans import call_with_pointers
from jitgemm.tensors import views
from jitgemm.tensors.devices import Allocation, DeviceContext, make_allocation
from jitgemm.tensors.formats import get_extent_bytes
from jitgemm.tensors.torch_internals import increment_versions
from jitgemm.tensors.validation import OUT_INDEX, GemmSignature, Operands


class GemmConfiguration(NamedTuple):
    """The parts of a GEMM call that depend on M or on strides."""

    launches: tuple[LaunchConfig, ...]
    accesses: loader.MemoryAccesses
    out: Allocation
    workspace_bytes: int


def configure_gemm(
    device_context: DeviceContext, plan: Plan, signature: GemmSignature, operands: Operands
) -> GemmConfiguration:
    """`operands` are the batched views, after any copies, that the kernels access."""
    workspace_bytes = plan.instance.get_workspace_bytes(plan.problem)
    accesses: loader.MemoryAccesses = ()
    if device_context.emulated:
        extents = (*map(get_extent_bytes, operands), workspace_bytes)
        accesses = tuple((extent, index in (OUT_INDEX, len(operands))) for index, extent in enumerate(extents))
    out = make_allocation(signature.out_shape, signature.out_dtype)
    return GemmConfiguration(plan.launches, accesses, out, workspace_bytes)


def make_gemm_binder(device_context: DeviceContext, plan: Plan) -> Callable[[GemmConfiguration], PointerCall]:
    kernels = loader.load_kernels(device_context, plan.kernels, plan.problem)
    get_stream, allocate = device_context.make_stream_getter(), device_context.get_strided_allocator()

    def bind_gemm(configuration: GemmConfiguration) -> PointerCall:
        launches, accesses, (out_shape, out_strides, out_dtype), workspace_bytes = configuration
        launch_kernels = loader.bind_launches(device_context, launches, OPERANDS, accesses, None, kernels)

        # `arguments` may hold the only reference to a temporary that the kernel reads.
        def launch_gemm(arguments, x, w, x_scale, w_scale, bias, out_pointer, group_sizes):  # type: ignore[no-untyped-def]
            if out_pointer:
                out = arguments[OUT_INDEX]
                increment_versions((out,))  # so that autograd detects a write to a tensor that it saved
            else:
                out = allocate(out_shape, out_strides, out_dtype)
                out_pointer = out.data_ptr()
            values = (
                x,
                w,
                x_scale,
                w_scale,
                bias,
                out_pointer,
                group_sizes,
                # One workspace per call, so that streams and graphs share none. `_workspace` holds the reference.
                (_workspace := allocate((workspace_bytes,), (1,), torch.uint8)).data_ptr() if workspace_bytes else 0,
                0.0 if x_scale else arguments[2],
                0.0 if w_scale else arguments[3],
            )
            launch_kernels(get_stream(), values)
            return out

        return launch_gemm

    return bind_gemm


def requires_torch_copies(plan: Plan, operands: Operands, batched: views.BatchedViews) -> bool:
    """Whether a scale needs a copy or `batched` holds one. The copy kernel handles only x, w and out."""
    return not views.SCALE_NAMES.isdisjoint(plan.copies) or not views.are_views_of(operands, batched.operands)


def configure_with_copies(
    device_context: DeviceContext,
    plan: Plan,
    signature: GemmSignature,
    operands: Operands,
    unflattenable: dict[str, torch.Tensor],
) -> CopyingConfiguration:
    """`operands` are the batched views, and `unflattenable` is from `replace_unflattenable_operands`."""
    copied = {name: getattr(operands, name) for name in ("x", "w") if name in plan.copies}
    padded = {name: views.describe_padded_copy(view) for name, view in copied.items()}
    gemm = configure_gemm(device_context, plan, signature, operands._replace(**padded))
    matrices_by_index = {Operands._fields.index(name): view for name, view in (copied | unflattenable).items()}
    return configure_copies(device_context, gemm, matrices_by_index, OUT_INDEX)


def make_bound_call(
    device_context: DeviceContext, plan: Plan, signature: GemmSignature, operands: Operands, batched: views.BatchedViews
) -> BoundCall:
    kernel_operands, bind_gemm = views.copy_scales(batched, plan.copies), make_gemm_binder(device_context, plan)
    if plan.copies.keys() <= views.SCALE_NAMES:
        pointer_call = bind_gemm(configure_gemm(device_context, plan, signature, kernel_operands))
    else:
        configuration = configure_with_copies(device_context, plan, signature, kernel_operands, {})
        pointer_call = make_copying_binder(device_context, bind_gemm)(configuration)
    launch_gemm = partial(call_with_pointers, pointer_call)
    if not requires_torch_copies(plan, operands, batched):
        return launch_gemm
    allocate_out = device_context.make_allocator(signature.out_shape, signature.out_dtype)

    # Temporaries come from the current stream's allocator, which reuses them only after the kernel has run.
    def launch_on_copies(*arguments: torch.Tensor) -> torch.Tensor:
        operands = Operands(*arguments)
        out = allocate_out() if operands.out is None else operands.out
        result = launch_gemm(*views.copy_scales(views.make_batched_views(signature, operands, out), plan.copies))
        if result.data_ptr() != out.data_ptr():
            out.copy_(result.reshape(out.shape))
        return out

    return torch.no_grad()(launch_on_copies)


def bind_instance(
    instance: backends.Instance, device_context: DeviceContext, signature: GemmSignature, operands: Operands
) -> BoundCall:
    """Bind `instance`, bypassing the planner's selection."""
    batched, problem = make_views_and_problem(signature, operands)
    problem = problem._replace(batch_invariant=settings.get_settings().batch_invariant)
    plan = make_plan(instance, problem, device_context.gpu_spec)
    return make_bound_call(device_context, plan, signature, operands, batched)


def make_views_and_problem(signature: GemmSignature, operands: Operands) -> tuple[views.BatchedViews, GemmProblem]:
    out = operands.x.new_empty(signature.out_shape, dtype=signature.out_dtype) if operands.out is None else operands.out
    batched = views.make_batched_views(signature, operands, out)
    return batched, views.make_problem(signature, batched)
