"""The copies around an operation: of inputs that its kernels cannot read, and to an `out` that they cannot write."""

from collections.abc import Callable, Sequence
from itertools import batched
from typing import Any, NamedTuple

import torch

from jitgemm.problem import copies
from jitgemm.problem.copies import MatrixCopy
from jitgemm.problem.gemm import VECTOR_BYTES, Layout, round_up
from jitgemm.problem.kernel import LaunchConfig
from jitgemm.runtime import loader
from jitgemm.runtime.guards import Arguments, PointerCall
from jitgemm.tensors import views
from jitgemm.tensors.devices import Allocation, DeviceContext

SCRATCH_ALIGNMENT = 256


class _CopyLaunch(NamedTuple):
    """One launch, which copies one or two arguments."""

    first_index: int
    last_index: int
    launch: LaunchConfig
    accesses: loader.MemoryAccesses


class CopyingConfiguration(NamedTuple):
    """The parts of a call with copies that depend on M or on strides. One scratch allocation holds all copies."""

    operation: Any  # the configuration of the operation on the copies
    input_launches: tuple[_CopyLaunch, ...]
    out_launch: _CopyLaunch | None
    offsets: tuple[tuple[int, int], ...]  # the argument index and the scratch offset of each copy
    scratch_shape: tuple[int]

    @property
    def out(self) -> Allocation:
        return self.operation.out


def configure_copies(
    device_context: DeviceContext,
    operation: Any,
    matrices_by_index: dict[int, torch.Tensor],
    out_index: int,
    pads_out: bool = False,
) -> CopyingConfiguration:
    """Configure a row-major copy of each argument in `matrices_by_index`, which holds views of three dimensions.

    An input's rows are padded as in `views.describe_padded_copy`, and with `pads_out` so are those of `out`. The last
    axis of `out`, and of an input with multi-byte elements, must be contiguous.
    """
    matrix_copies, offsets, scratch_bytes = {}, [], 0
    for index, matrices in sorted(matrices_by_index.items()):
        (groups, rows, columns), size = matrices.shape, matrices.element_size()
        layout, row_bytes = views.get_matrix_layout(matrices), columns * size
        original = Layout(layout.row_stride * size, layout.column_stride, layout.group_stride * size)
        is_padded = pads_out or index != out_index
        packed = Layout.make_packed(rows, round_up(row_bytes, VECTOR_BYTES) if is_padded else row_bytes, stacked=True)
        if index == out_index:
            matrix_copies[index] = MatrixCopy(groups, rows, row_bytes, packed, original)
        else:
            matrix_copies[index] = MatrixCopy(groups, rows, row_bytes, original, packed, packed.row_stride - row_bytes)
        offsets.append((index, scratch_bytes))
        scratch_bytes += round_up(groups * packed.group_stride, SCRATCH_ALIGNMENT)

    def configure_launch(indices: Sequence[int]) -> _CopyLaunch:
        group = [matrix_copies[index] for index in indices]
        launch = copies.build_launch(device_context.gpu_spec.target, group)
        return _CopyLaunch(indices[0], indices[-1], launch, list_accesses(device_context, group))

    input_pairs = batched([index for index in matrix_copies if index != out_index], 2)
    input_launches = tuple(map(configure_launch, input_pairs))
    out_launch = configure_launch([out_index]) if out_index in matrix_copies else None
    return CopyingConfiguration(operation, input_launches, out_launch, tuple(offsets), (scratch_bytes,))


def list_accesses(
    device_context: DeviceContext, group: list[MatrixCopy], element_bytes: int = 1
) -> tuple[tuple[int, bool], ...]:
    """Return the accesses through the two sources and the two destinations. One copy counts as both."""
    if not device_context.emulated:
        return ()
    pair = group[0], group[-1]
    return (
        *((copy.source_extent, False) for copy in pair),
        *((copy.destination_extent * element_bytes, True) for copy in pair),
    )


def make_copying_binder(
    device_context: DeviceContext, bind_operation: Callable[[Any], PointerCall]
) -> Callable[[CopyingConfiguration], PointerCall]:
    """Return a binder whose calls run the copies around those of `bind_operation`.

    Those calls must access memory only through the addresses that they receive, and return the `out` argument.
    """
    kernels = loader.load_kernels(device_context, [copies.get_kernel(device_context.gpu_spec.target)])
    get_stream, allocate = device_context.make_stream_getter(), device_context.get_strided_allocator()

    def bind_copy(copy: _CopyLaunch) -> tuple[Any, int, int]:
        launch_copy = loader.bind_launches(
            device_context, (copy.launch,), copies.OPERANDS, copy.accesses, None, kernels
        )
        return launch_copy, copy.first_index, copy.last_index

    def bind_with_copies(configuration: CopyingConfiguration) -> PointerCall:
        operation, input_launches, out_launch, offsets, scratch_shape = configuration
        launch_operation = bind_operation(operation)
        if not offsets:
            return launch_operation
        input_copies = [*map(bind_copy, input_launches)]
        copy_out, out_index, _ = bind_copy(out_launch) if out_launch else (None, 0, 0)

        def launch_on_copies(arguments: Arguments, *pointers: int) -> Any:
            # The current stream's allocator reuses the scratch memory only after the kernels have run.
            scratch, stream = allocate(scratch_shape, (1,), torch.uint8), get_stream()
            scratch_pointer, copied = scratch.data_ptr(), [*pointers]
            for index, offset in offsets:
                copied[index] = scratch_pointer + offset
            for copy_inputs, first, last in input_copies:
                copy_inputs(stream, (pointers[first], pointers[last], copied[first], copied[last], 0, 0, 0.0, 0.0))
            if not copy_out:
                return launch_operation(arguments, *copied)
            if not pointers[out_index]:
                arguments = (*arguments[:out_index], allocate(*operation.out), *arguments[out_index + 1 :])
            out = launch_operation(arguments, *copied)
            source, destination = copied[out_index], out.data_ptr()
            copy_out(stream, (source, source, destination, destination, 0, 0, 0.0, 0.0))
            return out

        return launch_on_copies

    return bind_with_copies
