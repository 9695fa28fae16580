"""The masked layout of `batched_gemm`: only the first `row_counts[b]` rows of matrix b are computed."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from jitgemm.ops.gemm import plan_gemm
from jitgemm.runtime.guards import Arguments, BoundCall, PointerCall, guard_out_overlap
from jitgemm.runtime.launcher import GemmConfiguration
from jitgemm.runtime.shared_plans import SharedPlan
from jitgemm.tensors.devices import DeviceContext
from jitgemm.tensors.scales import ScaleLike
from jitgemm.tensors.validation import INPUT_INDICES, OUT_INDEX, Operands, check_gemm


class BatchedArguments(NamedTuple):
    """`Operands`, with `row_counts` as its `group_sizes`."""

    x: torch.Tensor
    w: torch.Tensor
    x_scale: ScaleLike
    w_scale: ScaleLike
    bias: torch.Tensor | None = None
    out: torch.Tensor | None = None
    row_counts: torch.Tensor | None = None


def plan_batched_gemm(
    device_context: DeviceContext | None, arguments: Arguments, out_dtype: torch.dtype | None
) -> BoundCall:
    operands = Operands(*arguments)
    if operands.group_sizes is None:
        return plan_gemm("batched", device_context, arguments, out_dtype)
    signature = check_gemm("batched", operands, out_dtype)

    def allocate_zeros(x: torch.Tensor) -> torch.Tensor:
        return x.new_zeros(signature.out_shape, dtype=signature.out_dtype)

    if device_context is None or signature.is_empty:
        unmasked_operands = operands._replace(out=None, group_sizes=None)
        run_unmasked = plan_gemm("batched", device_context, unmasked_operands, signature.out_dtype)

        @torch.no_grad()
        def run_masked(*values: Any) -> torch.Tensor:
            masked = BatchedArguments(*values)
            return copy_counted_rows(masked, run_unmasked(*masked._replace(out=None, row_counts=None)))

        call: BoundCall = guard_out_overlap(arguments, run_masked, OUT_INDEX, INPUT_INDICES)
    else:
        call = plan_gemm("batched", device_context, operands, out_dtype)
        if operands.out is None and isinstance(call, SharedPlan):
            bind = partial(_bind_with_zeroed_output, call.bind, device_context.get_strided_allocator())
            return replace(call, bind=bind, call=bind(call.configure(arguments)))
        if operands.out is None:
            call = plan_gemm("batched", device_context, operands._replace(out=allocate_zeros(operands.x)), out_dtype)
    if operands.out is not None:
        return call
    return lambda *values: call(*Operands(*values)._replace(out=allocate_zeros(values[0])))


def _bind_with_zeroed_output(
    bind: Callable[[GemmConfiguration], PointerCall],
    allocate: Callable[..., torch.Tensor],
    configuration: GemmConfiguration,
) -> PointerCall:
    launch_gemm, out_allocation = bind(configuration), configuration.out

    def launch_masked(arguments, x, w, x_scale, w_scale, bias, _, row_counts):  # type: ignore[no-untyped-def]
        out = allocate(*out_allocation).zero_()
        arguments = (*arguments[:OUT_INDEX], out, arguments[-1])
        return launch_gemm(arguments, x, w, x_scale, w_scale, bias, out.data_ptr(), row_counts)

    return launch_masked


def copy_counted_rows(arguments: BatchedArguments, result: torch.Tensor) -> torch.Tensor:
    """Copy `result` to `arguments.out`, except for the rows past `arguments.row_counts`."""
    out, row_counts = arguments.out, arguments.row_counts
    assert out is not None
    if row_counts is None:
        return out.copy_(result)
    is_counted = torch.arange(out.shape[1], device=out.device) < row_counts[:, None]
    return out.copy_(result.where(is_counted[..., None], out))
