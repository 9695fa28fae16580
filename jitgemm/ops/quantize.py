"""Planning of quantization to FP8."""

import math
from collections.abc import Callable
from functools import partial
from numbers import Real
from typing import Any, NamedTuple, get_args

import torch

from jitgemm.problem import quantizers
from jitgemm.problem.gemm import ScaleKind, get_scale_shape
from jitgemm.problem.kernel import LaunchConfig
from jitgemm.runtime import loader
from jitgemm.runtime.guards import ArgumentRoles, Arguments, BoundCall, PointerCall
from jitgemm.runtime.shared_plans import call_with_pointers, make_shared_plan
from jitgemm.tensors import reference, views
from jitgemm.tensors.devices import Allocation, DeviceContext, make_allocation
from jitgemm.tensors.formats import (
    FLOAT_DTYPES,
    FP8_DTYPES,
    check_dtype,
    check_scale,
    check_tensor,
    fp8_dtype,
    get_dtype_name,
    get_extent_bytes,
)
from jitgemm.tensors.scales import ScaleLike, get_quantized_scale_shape, infer_scale_granularities
from jitgemm.tensors.validation import check_storage_and_devices


class QuantizeArguments(NamedTuple):
    x: torch.Tensor
    scale: ScaleLike | None
    scale_ub: ScaleLike | None


class QuantizeSignature(NamedTuple):
    """A validated call, with x viewed as [matrix_count, row_count, K]."""

    per: ScaleKind
    dtype: torch.dtype
    limit: int
    shape: tuple[int, int, int]
    scale_shape: tuple[int, ...]

    def make_views(self, x: torch.Tensor, scale: Any, scale_ub: Any) -> tuple[torch.Tensor, Any, Any]:
        """Return the arguments in the kernel's shapes, as views where possible."""
        if isinstance(scale, torch.Tensor):
            shape = (self.shape[0], *get_scale_shape(self.per, *self.shape[1:]))
            scale = scale.reshape(()).expand(shape) if scale.numel() == 1 else scale.reshape(shape)
        return x.reshape(self.shape), scale, scale_ub


class QuantizeConfiguration(NamedTuple):
    """The parts of a call that depend on x's row count or strides."""

    launches: tuple[LaunchConfig, ...]
    accesses: loader.MemoryAccesses
    q: Allocation
    scale: Allocation
    workspace_bytes: int


_ROLES = ArgumentRoles(row_indices=(0,), aligned_indices=(0,))


def check_scale_values(name: str, scale: ScaleLike | None, scale_ub: ScaleLike | None) -> None:
    """Validate float scales. This runs on every call, because no plan cache guard checks a float's value."""
    if scale is not None and scale_ub is not None:
        raise ValueError(f"scale_ub caps a computed scale, so it cannot be combined with a fixed {name}")
    value = scale_ub if scale is None else scale
    if value is None or isinstance(value, torch.Tensor) or not isinstance(value, (float, Real)):
        return
    if scale is not None and not 1e-45 <= value <= 3.4e38:  # literals: Dynamo would make a global an input
        raise ValueError(f"{name} must be positive and finite in fp32, not {scale}")
    if not value > 0:
        raise ValueError(f"scale_ub must be positive, not {scale_ub}")


def check_quantize_values(arguments: QuantizeArguments) -> None:
    check_scale_values("scale", arguments.scale, arguments.scale_ub)


def resolve_quantize_options(
    arguments: QuantizeArguments, per: ScaleKind, dtype: torch.dtype | None, full_range: bool
) -> tuple[ScaleKind, torch.dtype, bool]:
    """An explicit dtype keeps a cached or exported graph from being reused for the other FP8 format."""
    return per, dtype or fp8_dtype(arguments.x.device), full_range


def make_fake_quantize_output(
    arguments: QuantizeArguments, per: ScaleKind, dtype: torch.dtype, full_range: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    x = arguments.x
    return x.new_empty(x.shape, dtype=dtype), x.new_empty(get_quantized_scale_shape(per, x.shape), dtype=torch.float32)


def check_quantize(
    arguments: Arguments, per: ScaleKind, dtype: Any, full_range: bool = False, scale_name: str = "scale"
) -> QuantizeSignature:
    x, scale, scale_ub = arguments
    check_tensor("x", x, FLOAT_DTYPES)
    if per not in get_args(ScaleKind):
        raise ValueError(f'per must be "tensor", "row", "group" or "block", not {per!r}')
    if x.dim() == 0:
        raise ValueError("x must have at least one dimension")
    dtype = fp8_dtype(x.device) if dtype is None else dtype
    check_dtype("dtype", dtype, FP8_DTYPES)
    check_storage_and_devices(x=x, scale_ub=scale_ub, **{scale_name: scale})
    if scale_ub is not None:
        check_scale("scale_ub", scale_ub)
        if isinstance(scale_ub, torch.Tensor) and scale_ub.numel() != 1:
            raise ValueError(f"scale_ub must be one value, but it has shape {list(scale_ub.shape)}")

    matrix_count = math.prod(x.shape[:-2]) if per == "block" else 1
    row_count = math.prod(x.shape[-2:-1] if per == "block" else x.shape[:-1])
    if scale is not None:
        granularities = infer_scale_granularities(scale_name, scale, x.shape)
        if granularities[0].kind != "tensor" and (per, matrix_count) not in granularities:
            expected = list(get_quantized_scale_shape(per, x.shape))
            raise ValueError(
                f"{scale_name} has shape {list(scale.shape)}, but scales per {per} need one value or {expected}"
            )
    limit = int(torch.finfo(dtype).max) if full_range else quantizers.FP8_LIMITS[get_dtype_name(dtype)]
    return QuantizeSignature(
        per, dtype, limit, (matrix_count, row_count, x.shape[-1]), get_quantized_scale_shape(per, x.shape)
    )


def is_column_major(x_view: torch.Tensor) -> bool:
    return quantizers.is_column_major(views.get_matrix_layout(x_view))


def configure_quantizer(
    device_context: DeviceContext,
    signature: QuantizeSignature,
    x_shape: tuple[int, ...],
    argument_views: Arguments,
    supports_column_major: bool = False,
) -> QuantizeConfiguration:
    """Without `supports_column_major`, the kernel depends only on x's dtype, K and the scale kind."""
    x, scale, scale_ub = argument_views
    if not supports_column_major and is_column_major(x):
        raise ValueError("a column-major x needs the transposing quantizer")
    input_scale = scale_ub if scale is None else scale
    problem = quantizers.QuantizeProblem(
        *signature.shape,
        x=views.get_matrix_layout(x),
        x_dtype=get_dtype_name(x.dtype),
        per=signature.per,
        fp8=get_dtype_name(signature.dtype),
        limit=signature.limit,
        fixed=None if scale is None else views.get_broadcast_layout(scale),
        input_scale_dtype=get_dtype_name(input_scale.dtype) if isinstance(input_scale, torch.Tensor) else "float32",
    )
    launches, workspace_bytes = quantizers.build_launches(problem, device_context.gpu_spec.target)
    accesses = (
        loader.MemoryAccess(get_extent_bytes(x)),
        loader.MemoryAccess(x.numel(), writes=True),
        loader.MemoryAccess(4 * math.prod(signature.scale_shape), writes=True),
        loader.MemoryAccess(get_extent_bytes(scale)),
        loader.MemoryAccess(get_extent_bytes(scale_ub)),
        loader.MemoryAccess(workspace_bytes, writes=True),
    )
    return QuantizeConfiguration(
        launches,
        tuple((*access,) for access in accesses) if device_context.emulated else (),
        make_allocation(x_shape, signature.dtype),
        make_allocation(signature.scale_shape, torch.float32),
        workspace_bytes,
    )


def load_quantizer(device_context: DeviceContext, configuration: QuantizeConfiguration) -> loader.LoadedKernels:
    return loader.load_kernels(device_context, (launch.kernel for launch in configuration.launches))


def plan_quantize(
    device_context: DeviceContext | None,
    arguments: Arguments,
    per: ScaleKind,
    dtype: torch.dtype | None,
    full_range: bool,
) -> BoundCall:
    signature = check_quantize(arguments, per, dtype, full_range)
    if device_context is None or not arguments[0].numel():
        return lambda *arguments: _quantize_with_torch(signature, *arguments)

    signature = _split_leading_axes(signature, arguments[0])
    argument_views = signature.make_views(*arguments)
    configuration = configure_quantizer(device_context, signature, arguments[0].shape, argument_views, True)
    kernels = load_quantizer(device_context, configuration)
    bind_quantizer = _make_quantizer_binder(device_context, kernels)
    if views.are_views_of(arguments, argument_views):
        kernel_names = frozenset(kernels.functions)
        reconfigure = partial(_reconfigure_quantizer, device_context, kernel_names, per, signature.dtype, full_range)
        return make_shared_plan(kernel_names, None, _ROLES, reconfigure, bind_quantizer, arguments, configuration)
    launch_quantizer = bind_quantizer(configuration)
    return lambda *arguments: call_with_pointers(launch_quantizer, *signature.make_views(*arguments))


def _split_leading_axes(signature: QuantizeSignature, x: torch.Tensor) -> QuantizeSignature:
    """View x as several matrices if flattening it would copy it. Block scales already determine the matrices."""
    if signature.per == "block" or x.dim() < 3 or (matrices := views.try_view_as_matrices(x)) is None:
        return signature
    return signature._replace(shape=matrices.shape)


def _reconfigure_quantizer(
    device_context: DeviceContext,
    kernel_names: frozenset[str],
    per: ScaleKind,
    dtype: torch.dtype,
    full_range: bool,
    arguments: Arguments,
) -> QuantizeConfiguration:
    signature = _split_leading_axes(check_quantize(arguments, per, dtype, full_range), arguments[0])
    configuration = configure_quantizer(
        device_context, signature, arguments[0].shape, signature.make_views(*arguments), True
    )
    if not kernel_names.issuperset(launch.kernel.name for launch in configuration.launches):
        raise ValueError("x's layout needs a kernel that the plan has not loaded")
    return configuration


def _make_quantizer_binder(
    device_context: DeviceContext, kernels: loader.LoadedKernels
) -> Callable[[QuantizeConfiguration], PointerCall]:
    get_stream, allocate = device_context.make_stream_getter(), device_context.get_strided_allocator()

    def bind_quantizer(configuration: QuantizeConfiguration) -> PointerCall:
        launches, accesses, q_allocation, scale_allocation, workspace_bytes = configuration
        launch_kernels = loader.bind_launches(device_context, launches, quantizers.OPERANDS, accesses, None, kernels)

        def launch_quantizer(arguments: Arguments, x: int, fixed_scale: int, scale_ub: int) -> Any:
            q, scale = allocate(*q_allocation), allocate(*scale_allocation)
            values = (
                x,
                q.data_ptr(),
                scale.data_ptr(),
                fixed_scale,
                scale_ub,
                (_workspace := allocate((workspace_bytes,), (1,), torch.uint8)).data_ptr() if workspace_bytes else 0,
                0.0 if fixed_scale else arguments[1] or 0.0,
                0.0 if scale_ub else arguments[2] or math.inf,
            )
            launch_kernels(get_stream(), values)
            return q, scale

        return launch_quantizer

    return bind_quantizer


@torch.no_grad()
def _quantize_with_torch(
    signature: QuantizeSignature, x: torch.Tensor, fixed_scale: Any, scale_ub: Any
) -> tuple[torch.Tensor, torch.Tensor]:
    per, limit = signature.per, signature.limit
    values, fixed_scale, scale_ub = signature.make_views(x, fixed_scale, scale_ub)
    if fixed_scale is None:
        scale = reference.compute_scales(values, per, limit, math.inf if scale_ub is None else scale_ub)
    else:
        scale = x.new_empty(values.shape[0], *get_scale_shape(per, *values.shape[1:]), dtype=torch.float32)
        scale[...] = fixed_scale if isinstance(fixed_scale, torch.Tensor) else float(fixed_scale)
    q = reference.quantize_values(values, scale, per, limit, signature.dtype)
    return q.reshape(x.shape).contiguous(), scale.reshape(signature.scale_shape)
