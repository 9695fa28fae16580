"""Launching a fused plan, whose GEMM kernel quantizes x itself. Its calls take the arguments of `linear`."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from jitgemm import backends
from jitgemm.planner.fusion import UnquantizedInput, make_fused_plan
from jitgemm.planner.selection import Plan, make_plan
from jitgemm.problem.arguments import OPERANDS
from jitgemm.problem.gemm import Quantization
from jitgemm.runtime import launcher, loader
from jitgemm.runtime.guards import BoundCall, PointerCall
from jitgemm.runtime.shared_plans import call_with_pointers
from jitgemm.tensors import views
from jitgemm.tensors.devices import DeviceContext
from jitgemm.tensors.scales import ScaleLike
from jitgemm.tensors.torch_internals import increment_versions
from jitgemm.tensors.validation import GemmSignature, Operands, get_overlap_interval


class FusedConfiguration(NamedTuple):
    """The parts of a call that depend on M or on strides."""

    gemm: launcher.GemmConfiguration
    overlap_interval: tuple[int, int]  # of x's address minus out's


def describe_input(x: torch.Tensor, static_scale: ScaleLike | None, scale_ub: ScaleLike | None) -> UnquantizedInput:
    """`x` and a tensor `static_scale` are the quantizer's views, of three dimensions."""
    if static_scale is not None:
        return UnquantizedInput(
            views.get_matrix_layout(x), views.get_scale_layout("group", static_scale), Quantization.STATIC
        )
    scale_ub = scale_ub.reshape(1, 1, 1) if isinstance(scale_ub, torch.Tensor) else math.inf
    return UnquantizedInput(views.get_matrix_layout(x), views.get_scale_layout("tensor", scale_ub))


def configure_launches(
    device_context: DeviceContext,
    plan: Plan,
    signature: GemmSignature,
    operands: Operands,
    x: torch.Tensor,
    static_scale: ScaleLike | None,
    scale_ub: ScaleLike | None,
) -> FusedConfiguration:
    """`operands` are the batched views of the unfused GEMM, and the later parameters those of `describe_input`."""
    x_scale = scale_ub if static_scale is None else static_scale
    operands = operands._replace(x=x, x_scale=math.inf if x_scale is None else x_scale)
    gemm = launcher.configure_gemm(device_context, plan, signature, operands)
    return FusedConfiguration(gemm, get_overlap_interval(operands.out, x) or (0, 0))


def make_binder(
    device_context: DeviceContext, plan: Plan, run_unfused: BoundCall
) -> Callable[[FusedConfiguration], PointerCall]:
    """`run_unfused` takes the calls whose `out` overlaps x, which one workgroup may write while another reads it."""
    kernels = loader.load_kernels(device_context, plan.kernels, plan.problem)
    get_stream, allocate = device_context.make_stream_getter(), device_context.get_strided_allocator()

    def bind_fused(configuration: FusedConfiguration) -> PointerCall:
        (launches, accesses, (out_shape, out_strides, out_dtype), workspace_bytes), (start, stop) = configuration
        launch_kernels = loader.bind_launches(device_context, launches, OPERANDS, accesses, None, kernels)

        def launch_fused(arguments, x, w, w_scale, bias, static_scale, scale_ub, out_pointer):  # type: ignore[no-untyped-def]
            if out_pointer:
                if start <= x - out_pointer < stop:
                    return run_unfused(*arguments)
                out = arguments[6]
                increment_versions((out,))
            else:
                out = allocate(out_shape, out_strides, out_dtype)
                out_pointer = out.data_ptr()
            x_scale = static_scale or scale_ub
            values = (
                x,
                w,
                x_scale,
                w_scale,
                bias,
                out_pointer,
                0,
                (_workspace := allocate((workspace_bytes,), (1,), torch.uint8)).data_ptr() if workspace_bytes else 0,
                0.0 if x_scale else arguments[4] or arguments[5] or math.inf,
                0.0 if w_scale else arguments[2],
            )
            launch_kernels(get_stream(), values)
            return out

        return launch_fused

    return bind_fused


def run_instance(
    instance: backends.Instance,
    device_context: DeviceContext,
    signature: GemmSignature,
    operands: Operands,
    x: torch.Tensor,
) -> None:
    """Run `instance`'s fused kernel on a 2-D `x`, in place of the x and x_scale of `operands`."""
    batched, problem = launcher.make_views_and_problem(signature, operands)
    plan = make_fused_plan(make_plan(instance, problem, device_context.gpu_spec), describe_input(x[None], None, None))
    if plan is None:
        raise ValueError(f"{instance.name} has no fused kernel for {problem.label}")
    configuration = configure_launches(device_context, plan, signature, batched.operands, x[None], None, None)
    launch_fused = make_binder(device_context, plan, lambda *_: None)(configuration)
    call_with_pointers(launch_fused, x, operands.w, operands.w_scale, operands.bias, None, None, operands.out)
