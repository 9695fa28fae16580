"""Converts validated tensors to kernel operands: batched views, their layouts, and the copies a plan requires."""

import math
from typing import Any, NamedTuple

import torch

from jitgemm.problem.gemm import BROADCAST, VECTOR_BYTES, GemmProblem, Layout, ScaleKind, ScaleLayout, round_up
from jitgemm.tensors.formats import get_dtype_name
from jitgemm.tensors.preshuffle import AddressableWeight
from jitgemm.tensors.scales import ScaleGranularity, ScaleLike, expand_block_rows, view_scale_as_batch
from jitgemm.tensors.symbolic import SymbolicTensor
from jitgemm.tensors.validation import GemmSignature, Operands

SCALE_NAMES = frozenset(("x_scale", "w_scale"))


class BatchedViews(NamedTuple):
    """The operands as [matrix_count, row_count, column_count]. Each is a view where possible."""

    operands: Operands
    x_kind: ScaleKind
    w_kind: ScaleKind


def make_batched_views(signature: GemmSignature, operands: Operands, out: torch.Tensor) -> BatchedViews:
    n, k = signature.n, signature.k

    def view_scale(
        scale: ScaleLike, granularity: ScaleGranularity, matrix_count: int, row_count: int
    ) -> tuple[ScaleLike, ScaleKind]:
        if not isinstance(scale, torch.Tensor):
            return scale, "tensor"
        return view_scale_as_batch(scale, granularity, matrix_count, row_count, k)

    x_scale, x_kind = view_scale(operands.x_scale, signature.x_scale, signature.batches, signature.m)
    w_scale, w_kind = view_scale(operands.w_scale, signature.w_scale, signature.groups, n)
    bias, group_sizes = operands.bias, operands.group_sizes
    batched_operands = Operands(
        x=operands.x.reshape(signature.batches, signature.m, k),
        w=operands.w.reshape(signature.groups, n, k),
        x_scale=x_scale,
        w_scale=w_scale,
        bias=None if bias is None else bias.reshape(bias.shape[0] if bias.dim() > 1 else 1, 1, n),
        out=out.reshape(signature.batches, signature.m, n),
        group_sizes=None if group_sizes is None else group_sizes.contiguous(),
    )
    return BatchedViews(batched_operands, x_kind, w_kind)


def are_views_of(operands: tuple[Any, ...], batched: tuple[Any, ...]) -> bool:
    """Whether each tensor in `batched` is a view of its operand."""
    pairs = zip(operands, batched, strict=True)
    return all(operand.data_ptr() == view.data_ptr() for operand, view in pairs if isinstance(operand, torch.Tensor))


def make_problem(signature: GemmSignature, batched: BatchedViews) -> GemmProblem:
    x, w, x_scale, w_scale, bias, out, group_sizes = batched.operands
    assert out is not None
    return GemmProblem(
        signature.m,
        signature.n,
        signature.k,
        x=get_matrix_layout(x),
        w=get_matrix_layout(w),
        out=get_matrix_layout(out),
        x_scale=get_scale_layout(batched.x_kind, x_scale),
        w_scale=get_scale_layout(batched.w_kind, w_scale),
        out_dtype=get_dtype_name(out.dtype),
        bias_dtype=None if bias is None else get_dtype_name(bias.dtype),
        bias=get_broadcast_layout(bias),
        mode=signature.mode,
        groups=signature.groups,
        group_sizes_bytes=4 if group_sizes is None else group_sizes.element_size(),
        is_masked=signature.mode == "batched" and group_sizes is not None,
    )


def get_matrix_layout(matrices: torch.Tensor) -> Layout:
    """torch leaves the stride of a size-1 axis unspecified, so such an axis gets a stride that needs no copy."""
    if type(matrices) is AddressableWeight:
        return matrices.get_layout()
    (matrix_count, row_count, column_count), (group_stride, row_stride, column_stride) = (
        matrices.shape,
        matrices.stride(),
    )
    return Layout(
        row_stride if row_count > 1 else round_up(column_count, VECTOR_BYTES),
        column_stride if column_count > 1 else 1,
        group_stride if matrix_count > 1 else 0,
        _get_alignment(matrices),
    )


def get_scale_layout(kind: ScaleKind, scale: ScaleLike) -> ScaleLayout:
    dtype = scale.dtype if isinstance(scale, torch.Tensor) else torch.float32
    return ScaleLayout(kind, get_broadcast_layout(scale), get_dtype_name(dtype))


def get_broadcast_layout(values: ScaleLike | None) -> Layout:
    """Return the layout of a scale or bias. It omits the alignment, so that no plan depends on it."""
    if not isinstance(values, torch.Tensor):
        return BROADCAST
    group, row, column = (stride if size > 1 else 0 for size, stride in zip(values.shape, values.stride(), strict=True))
    return Layout(row, column, group)


def get_metadata(tensor: Any) -> Any:
    """Return a `SymbolicTensor` like `tensor`, whose methods raise ValueError where torch's would copy."""
    return SymbolicTensor(tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.data_ptr() % VECTOR_BYTES)


def describe_padded_copy(tensor: Any) -> Any:
    """Return the metadata of a contiguous copy of `tensor` whose rows are zero-padded to a multiple of 16 bytes."""
    column_count = round_up(tensor.shape[-1], VECTOR_BYTES // tensor.element_size())
    return get_metadata(tensor).new_empty((*tensor.shape[:-1], column_count), tensor.dtype)


def try_reshape(tensor: Any, shape: tuple[int, ...]) -> Any:
    """Return the metadata of a view of the non-empty `tensor` with `shape`, or None if there is no such view."""
    try:
        return get_metadata(tensor).reshape(shape)
    except ValueError:
        return None


def try_view_as_matrices(tensor: Any) -> Any:
    """Return the metadata of a view as the fewest matrices, or None if the leading axes need over two strides."""
    *leading, column_count = tensor.shape or (1,)
    for split in range(max(len(leading), 1)):
        shape = (math.prod(leading[:split]), math.prod(leading[split:]), column_count)
        if (matrices := try_reshape(tensor, shape)) is not None:
            return matrices
    return None


def replace_unflattenable_operands(signature: GemmSignature, operands: Operands) -> tuple[Operands, dict[str, Any]]:
    """Replace an x or out whose leading axes need two strides with the metadata of a contiguous copy.

    Also return the view as matrices of each replaced operand, by name.
    """
    replaced = {}
    for name in ("x", "out") if signature.mode == "dense" else ():
        tensor = getattr(operands, name)
        if tensor is None or tensor.dim() < 3 or (matrices := try_view_as_matrices(tensor)) is None:
            continue
        if matrices.shape[0] > 1 and (name == "x" or get_matrix_layout(matrices).column_stride == 1):
            replaced[name] = matrices
    contiguous = {name: view.new_empty(getattr(operands, name).shape, view.dtype) for name, view in replaced.items()}
    return operands._replace(**contiguous), replaced


def copy_scales(batched: BatchedViews, copies: dict[str, str]) -> Operands:
    """Return the operands with a packed fp32 copy of each scale that `copies` names."""
    copied: dict[str, Any] = {}
    for name in copies.keys() & SCALE_NAMES:
        if isinstance(value := getattr(batched.operands, name), torch.Tensor):
            if name == "x_scale" and batched.x_kind == "block":
                value = expand_block_rows(value, batched.operands.x.shape[1])
            copied[name] = value.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
    return batched.operands._replace(**copied)


def _get_alignment(tensor: torch.Tensor) -> int:
    address = tensor.data_ptr() | VECTOR_BYTES
    return address & -address
