"""`dequantize` and `convert_fp8`. An eager call on a GPU is one launch of the copy kernel.

Both are also plain torch code with the same results. That code runs for autograd, tracers and tensor subclasses, on
devices without kernels, for layouts that the kernel cannot index, and if the kernel is neither cached nor compilable.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from jitgemm.errors import CacheMissError, DeviceError, ToolchainError
from jitgemm.jit.progress import logger
from jitgemm.ops.operation import Operation
from jitgemm.problem import copies
from jitgemm.problem.arguments import FLOAT_CODES
from jitgemm.problem.copies import CopyOperation, MatrixCopy, ScaleIndexing
from jitgemm.problem.gemm import SCALE_BLOCK, Layout
from jitgemm.problem.kernel import LaunchConfig
from jitgemm.runtime import loader
from jitgemm.runtime.guards import ArgumentRoles, Arguments, BoundCall, PointerCall
from jitgemm.runtime.operand_copies import list_accesses
from jitgemm.runtime.plan_cache import Options, run_cached_plan
from jitgemm.runtime.shared_plans import make_shared_plan
from jitgemm.tensors import formats, reference, torch_internals, views
from jitgemm.tensors.devices import Allocation, DeviceContext, get_device_context, make_allocation
from jitgemm.tensors.formats import FN, FNUZ, get_dtype_name, get_extent_bytes
from jitgemm.tensors.preshuffle import PreshuffledWeight
from jitgemm.tensors.scales import ScaleLike, view_scale_as_batch
from jitgemm.tensors.symbolic import SymbolicTensor

# The arguments are q, a scale that is not a tensor, and one that is. The plan cache's key includes the second
# argument's size, which must not depend on q's row count.
_ROLES = ArgumentRoles(row_indices=(0, 2), aligned_indices=())
_BLOCK_SHIFT = SCALE_BLOCK.bit_length() - 1
_MAX_FLAT_COLUMNS = 4096
_MAX_FP32 = torch.finfo(torch.float32).max


class _Configuration(NamedTuple):
    """The parts of a call that depend on q's sizes or strides."""

    launch: LaunchConfig
    accesses: loader.MemoryAccesses
    out: Allocation
    converted_scale: Allocation | None = None


class _Conversion:
    """An operation's planner, and its `DispatcherFallback`, which runs the torch code."""

    def __init__(
        self,
        run_with_torch: Callable[..., Any],
        configure: Callable[..., _Configuration],
        make_call: Callable[..., PointerCall],
    ) -> None:
        self.planner = self._plan_call  # bound once, because it is part of the plan cache's key
        self._run_with_torch, self._configure, self._make_call = run_with_torch, configure, make_call

    def requires_dispatcher(self, arguments: Arguments) -> bool:
        q, _, scale = arguments
        if type(q) not in (Tensor, torch.nn.Parameter) or type(scale) not in (Tensor, torch.nn.Parameter, type(None)):
            return True
        try:
            return Operation.requires_dispatcher(arguments) or get_device_context(q.device) is None
        except DeviceError:
            return True

    def call_custom_op(self, arguments: Arguments, options: Options) -> Any:
        q, scale_value, scale = arguments
        return self._run_with_torch(q, scale_value if scale is None else scale, *options)

    def run_instrumented(self, arguments: Arguments, options: Options) -> Any:
        if is_dynamo_compiling() or torch_internals.is_forward_ad_active() or self.requires_dispatcher(arguments):
            return self.call_custom_op(arguments, options)
        with torch_internals.record_profiler_range(f"jitgemm::{self._run_with_torch.__name__}"):
            return run_cached_plan(self.planner, arguments, options)

    def _plan_call(self, device_context: DeviceContext | None, arguments: Arguments, dtype: torch.dtype) -> BoundCall:
        def run_with_torch(*values: Any) -> Any:
            return self.call_custom_op(values, (dtype,))

        if device_context is None:
            return run_with_torch
        configure = partial(self._configure, device_context, dtype)
        try:
            configuration = configure(arguments)
            kernels = loader.load_kernels(device_context, [configuration.launch.kernel])
        except ValueError:  # an unsupported layout, or an invalid argument that the torch code reports
            return run_with_torch
        except (CacheMissError, DeviceError, ToolchainError) as error:
            _warn_missing_kernel(str(error))
            return run_with_torch
        get_stream, allocate = device_context.make_stream_getter(), device_context.get_strided_allocator()

        def bind_call(configuration: _Configuration) -> PointerCall:
            launches, accesses = (configuration.launch,), configuration.accesses
            launch_kernel = loader.bind_launches(device_context, launches, copies.OPERANDS, accesses, None, kernels)
            return self._make_call(configuration, launch_kernel, get_stream, allocate)

        return make_shared_plan(None, None, _ROLES, configure, bind_call, arguments, configuration)


def dequantize(q: Tensor, scale: ScaleLike, dtype: torch.dtype = torch.float32) -> Tensor:
    """Return q × scale in `dtype`."""
    arguments = (q, None, scale) if isinstance(scale, Tensor) else (q, scale, None)
    return run_cached_plan(_DEQUANTIZE.planner, arguments, (dtype,), _DEQUANTIZE)


def convert_fp8(q: Tensor, scale: ScaleLike, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Convert `q` to the FP8 format `dtype`. Return it with the fp32 scale that preserves its dequantized values.

    Conversion to e4m3fnuz is exact. Conversion from it keeps the scale and rounds magnitudes under 2⁻⁶.
    """
    if type(q) is PreshuffledWeight and not is_dynamo_compiling():
        blocks, storage_offset = q.get_spanned_blocks()
        blocks, scale = convert_fp8(blocks, scale, dtype)
        return PreshuffledWeight(blocks, q.matrix_shape, q.shape, q.stride(), storage_offset), scale
    arguments = (q, None, scale) if isinstance(scale, Tensor) else (q, scale, None)
    return run_cached_plan(_CONVERT_FP8.planner, arguments, (dtype,), _CONVERT_FP8)


def _configure_dequantize(device_context: DeviceContext, dtype: torch.dtype, arguments: Arguments) -> _Configuration:
    q, scale_value, scale = arguments
    granularity, shape = reference.check_dequantize(q, scale_value if scale is None else scale, dtype)
    if dtype == torch.float64:
        raise ValueError("the copy kernel has no fp64 output")
    q = views.get_metadata(q)
    flattened = views.try_reshape(q, shape)
    out = q.new_empty(shape, dtype) if flattened is None else _make_output(flattened, dtype)
    if flattened is None:
        shape = _view_as_matrices(q).shape
    if granularity.kind == "block":
        shape = (granularity.matrix_count, shape[0] * shape[1] // granularity.matrix_count, shape[2])

    row_shift = _BLOCK_SHIFT if granularity.kind == "block" else 0
    scales = views.get_scale_layout("tensor", 1.0)
    if scale is not None:
        scales = views.get_scale_layout(
            granularity.kind, view_scale_as_batch(views.get_metadata(scale), granularity, *shape)[0]
        )
    row_stride, column_stride, group_stride = scales.layout[:3]
    copy, is_transposed = _make_copy(q.reshape(shape), out.reshape(shape))
    if is_transposed:
        indexing = ScaleIndexing(column_stride, row_stride, group_stride, _BLOCK_SHIFT, row_shift)
    else:
        indexing = ScaleIndexing(row_stride, column_stride, group_stride, row_shift, _BLOCK_SHIFT)
    operation = CopyOperation.DEQUANTIZE_FN if q.dtype == FN else CopyOperation.DEQUANTIZE_FNUZ
    indexing = indexing._replace(type=FLOAT_CODES[scales.dtype])
    launch = copies.build_launch(device_context.gpu_spec.target, [copy], operation, get_dtype_name(dtype), indexing)
    accesses = list_accesses(device_context, [copy], dtype.itemsize)
    return _Configuration(launch, accesses and (*accesses, (get_extent_bytes(scale), False)), _get_allocation(out, q))


def _make_dequantize_call(configuration: _Configuration, launch_kernel: Any, get_stream: Any, allocate: Any) -> Any:
    shape, strides, dtype = configuration.out

    def launch_dequantize(arguments: Arguments, q: int, _: int, scale: int) -> Tensor:
        out = allocate(shape, strides, dtype)
        launch_kernel(get_stream(), (q, 0, out.data_ptr(), 0, scale, 0, 0.0 if scale else arguments[1], 0.0))
        return out

    return launch_dequantize


def _configure_convert_fp8(device_context: DeviceContext, dtype: torch.dtype, arguments: Arguments) -> _Configuration:
    q, scale_value, scale = arguments
    formats.check_convert_fp8(q, scale_value if scale is None else scale, dtype)
    if q.dtype == dtype:
        raise ValueError("q needs no conversion")
    q = views.get_metadata(q)
    source = _view_as_matrices(q)
    if q.is_contiguous() and (width := min(q.numel() & -q.numel(), _MAX_FLAT_COLUMNS)) >= SCALE_BLOCK:
        source = q.reshape(1, q.numel() // width, width)  # aligned rows for any K
    out = _make_output(source, dtype) if dtype == FN else source.new_empty(source.shape, dtype)
    copy, _ = _make_copy(source, out)

    converted_scale, scale_count, scale_dtype = None, 0, torch.float32 if scale is None else scale.dtype
    if scale is None:
        converted_scale, scale_count = make_allocation((), torch.float32), 1
    elif (dtype == FNUZ or scale_dtype != torch.float32) and scale.device == q.device and scale.is_contiguous():
        converted_scale, scale_count = make_allocation(scale.shape, torch.float32), scale.numel()
    operation = CopyOperation.CONVERT_TO_FN if dtype == FN else CopyOperation.CONVERT_TO_FNUZ
    indexing = ScaleIndexing(type=FLOAT_CODES[get_dtype_name(scale_dtype)])
    launch = copies.build_launch(device_context.gpu_spec.target, [copy], operation, None, indexing, scale_count)
    accesses = list_accesses(device_context, [copy])
    accesses = accesses and (*accesses, (get_extent_bytes(scale), False), (4 * scale_count, True))
    return _Configuration(launch, accesses, _get_allocation(out, q), converted_scale)


def _make_convert_fp8_call(configuration: _Configuration, launch_kernel: Any, get_stream: Any, allocate: Any) -> Any:
    (shape, strides, dtype), scale_allocation = configuration.out, configuration.converted_scale
    factor = 2.0 if dtype == FNUZ else 1.0

    def launch_conversion(arguments: Arguments, q: int, _: int, scale: int) -> tuple[Tensor, Tensor]:
        scale_value = 0.0 if arguments[1] is None else arguments[1]
        if abs(scale_value) > _MAX_FP32:  # torch rejects a finite one
            return formats.convert_fp8(arguments[0], scale_value, dtype)
        out = allocate(shape, strides, dtype)
        out_scale = allocate(*scale_allocation) if scale_allocation else formats.convert_fp8_scale(arguments[2], dtype)
        launch_kernel(get_stream(), (q, 0, out.data_ptr(), 0, scale, out_scale.data_ptr(), scale_value, factor))
        return out, out_scale

    return launch_conversion


def _view_as_matrices(q: SymbolicTensor) -> SymbolicTensor:
    if (matrices := views.try_view_as_matrices(q)) is None:
        raise ValueError("the copy kernel needs a non-empty q whose leading axes flatten to at most two strides")
    return matrices


def _make_output(matrices: SymbolicTensor, dtype: torch.dtype) -> SymbolicTensor:
    """Like torch's elementwise operations, keep column-major matrices column-major."""
    (groups, rows, columns), (_, row_stride, column_stride) = matrices.shape, matrices.stride()
    if column_stride > row_stride > 0 and rows > 1 and columns > 1:
        return SymbolicTensor((groups, rows, columns), (rows * columns, 1, rows), dtype, matrices.device, 0)
    return matrices.new_empty(matrices.shape, dtype)


def _make_copy(source: Any, destination: Any) -> tuple[MatrixCopy, bool]:
    """The kernel writes rows, so swap the axes of a column-major destination. Also return whether they are swapped."""
    groups, rows, columns = source.shape
    layouts = views.get_matrix_layout(source), views.get_matrix_layout(destination)
    if layouts[1].column_stride == 1:
        return MatrixCopy(groups, rows, columns, *layouts), False
    source, destination = (Layout(layout.column_stride, layout.row_stride, layout.group_stride) for layout in layouts)
    return MatrixCopy(groups, columns, rows, source, destination), True


def _get_allocation(out: SymbolicTensor, q: SymbolicTensor) -> Allocation:
    return q.shape, out.reshape(q.shape).stride(), out.dtype


@cache
def _warn_missing_kernel(reason: str) -> None:
    logger.warning("jitgemm: dequantize and convert_fp8 use slower torch operations, because %s", reason)


_DEQUANTIZE = _Conversion(reference.dequantize, _configure_dequantize, _make_dequantize_call)
_CONVERT_FP8 = _Conversion(formats.convert_fp8, _configure_convert_fp8, _make_convert_fp8_call)
