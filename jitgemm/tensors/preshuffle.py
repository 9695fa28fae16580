"""The preshuffled weight layout of the AMD kernels, and the tensor subclass that carries it.

A weight of [G, N, K] is stored as blocks of [G, N/16, K/16, 16 rows, 16 columns], with N and K zero-padded. The
subclass has the plain weight's shape and strides, and every torch operator reads and writes the plain values.
"""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NoReturn, Self

import torch
from torch import Tensor

from jitgemm.problem.gemm import PRESHUFFLE_BLOCK, Layout, ceil_div
from jitgemm.tensors import torch_internals
from jitgemm.tensors.symbolic import get_contiguous_strides
from jitgemm.tensors.wrappers import WrapperTensor, list_written_wrappers

aten = torch.ops.aten

PARTIAL_VIEW_REASON = "it is a view of part of a matrix, or has transposed axes"


class PlainWeightRequired(ValueError):
    """No kernel can read a preshuffled weight. The message is the reason; `add_unshuffle_fallback` catches it."""


def shuffle_matrices(matrices: Tensor) -> Tensor:
    """Return the blocks of [G, N, K] matrices of one-byte elements."""
    group_count, n, k = matrices.shape
    bits = matrices.view(torch.uint8)
    if n % PRESHUFFLE_BLOCK or k % PRESHUFFLE_BLOCK:
        bits = torch.nn.functional.pad(bits, (0, -k % PRESHUFFLE_BLOCK, 0, -n % PRESHUFFLE_BLOCK))
    row_blocks, column_blocks = ceil_div(n, PRESHUFFLE_BLOCK), ceil_div(k, PRESHUFFLE_BLOCK)
    blocks = bits.reshape(group_count, row_blocks, PRESHUFFLE_BLOCK, column_blocks, PRESHUFFLE_BLOCK).transpose(2, 3)
    return blocks.clone(memory_format=torch.contiguous_format).view(matrices.dtype)


def unshuffle_blocks(blocks: Tensor, n: int, k: int) -> Tensor:
    """Return a contiguous [G, N, K] tensor that shares no memory with `blocks`."""
    padded = blocks.view(torch.uint8).transpose(2, 3).clone(memory_format=torch.contiguous_format)
    padded = padded.flatten(3, 4).flatten(1, 2)
    return padded[:, :n, :k].contiguous().view(blocks.dtype)


class PreshuffledWeight(WrapperTensor, torch_internals.CompileCacheKeyMixin):
    """The result of `preshuffle_weight`, or a view of it. Strides and the storage offset refer to the plain weight."""

    DATA_ASSIGNMENT_ERROR = (
        "the data of a plain tensor cannot be a preshuffled weight; replace the tensor with torch.nn.Parameter(weight)"
    )

    blocks: Tensor
    matrix_shape: tuple[int, int]  # N and K before padding

    def __new__(
        cls,
        blocks: Tensor,
        matrix_shape: Sequence[int],
        shape: Sequence[int],
        strides: Sequence[int] | None = None,
        storage_offset: int | torch.SymInt = 0,
    ) -> Self:
        strides = get_contiguous_strides(shape) if strides is None else strides
        with torch.inference_mode(False):  # a view of a normal tensor must be a normal tensor
            weight = torch_internals.make_wrapper_subclass(
                cls, shape, strides, storage_offset, dtype=blocks.dtype, device=blocks.device
            )
        weight.blocks, weight.matrix_shape = blocks, (matrix_shape[0], matrix_shape[1])
        return weight

    @classmethod
    def from_plain(cls, w: Tensor) -> Self:
        n, k = w.shape[-2:]
        return cls(shuffle_matrices(w.detach().reshape(math.prod(w.shape[:-2]), n, k)), (n, k), w.shape)

    def unshuffle(self) -> Tensor:
        """Return a copy in the plain layout."""
        blocks, storage_offset = self.get_spanned_blocks()
        return self._apply_view(unshuffle_blocks(blocks, *self.matrix_shape), storage_offset)

    def has_whole_matrices(self, transposed: bool = False) -> bool:
        """Whether this view consists of consecutive, complete matrices, which the kernels can read in place."""
        (n, k), order = self.matrix_shape, -1 if transposed else 1
        if tuple(self.shape[-2:]) != (n, k)[::order] or self.stride()[-2:] != (k, 1)[::order]:
            return False
        leading_axes = zip(self.shape[:-2], self.stride(), get_contiguous_strides(self.shape), strict=False)
        is_consecutive = all(size == 1 or stride == expected for size, stride, expected in leading_axes)
        return is_consecutive and not self.storage_offset() % (n * k)

    def get_spanned_blocks(self) -> tuple[Tensor, int]:
        """Return the blocks of the matrices that this view spans, and its storage offset from the first of them."""
        matrix_size = math.prod(self.matrix_shape)
        first_matrix, offset = divmod(int(self.storage_offset()), matrix_size)
        extent = 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.stride(), strict=True))
        count = ceil_div(offset + extent, matrix_size) if self.numel() else 0
        return self.blocks if count == len(self.blocks) else self.blocks[first_matrix : first_matrix + count], offset

    def map_blocks(self, function: Callable[[Tensor], Tensor]) -> "PreshuffledWeight":
        """`function` is elementwise and maps zero to zero."""
        blocks, storage_offset = self.get_spanned_blocks()
        return PreshuffledWeight(function(blocks), self.matrix_shape, self.shape, self.stride(), storage_offset)

    @cached_property
    def addressable_alias(self) -> "AddressableWeight | None":
        """None if the kernels cannot read it or its transpose in place."""
        if not (has_address(self.blocks) and (self.has_whole_matrices() or self.has_whole_matrices(transposed=True))):
            return None
        return AddressableWeight(self.get_spanned_blocks()[0], self.matrix_shape, self.shape, self.stride())

    def store_values(self, values: Tensor) -> None:
        blocks, storage_offset = self.get_spanned_blocks()
        if self.has_whole_matrices():
            matrices = values.to(self.device, self.dtype).expand(self.shape).reshape(len(blocks), *self.matrix_shape)
        else:
            matrices = unshuffle_blocks(blocks, *self.matrix_shape)
            self._apply_view(matrices, storage_offset).copy_(values)
        blocks.copy_(shuffle_matrices(matrices))

    def _apply_view(self, matrices: Tensor, storage_offset: int) -> Tensor:
        if self.has_whole_matrices():
            return matrices.view(self.shape)
        return matrices.as_strided(self.shape, self.stride(), storage_offset)

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if (handler := OPERATOR_HANDLERS.get(operator)) is not None:
            return handler(operator, *args, **kwargs)
        if (result := operator.decompose(*args, **kwargs)) is not NotImplemented:  # autograd's key does this otherwise
            return result
        if isinstance(args[0], PreshuffledWeight):
            if torch.Tag.inplace_view in operator.tags:
                raise RuntimeError(f"{operator} would change the shape or storage of a preshuffled weight")
            if operator.is_view:
                return _create_views(operator, *args, **kwargs)
        return _run_on_plain_values(operator, *args, **kwargs)

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["blocks"], (self.matrix_shape, self.storage_offset())

    @staticmethod
    def __tensor_unflatten__(tensors: dict[str, Tensor], metadata: Any, shape: Any, strides: Any) -> Tensor:
        matrix_shape, storage_offset = metadata
        return PreshuffledWeight(tensors["blocks"], matrix_shape, shape, strides, storage_offset)

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, source: Tensor) -> None:
        if not isinstance(source, PreshuffledWeight):
            raise TypeError(
                "the data of a preshuffled weight cannot be a plain tensor; "
                "assign jitgemm.preshuffle_weight(tensor), or use copy_(tensor)"
            )
        Tensor.data.__set__(self, source)  # type: ignore[attr-defined]
        self.blocks, self.matrix_shape = source.blocks, source.matrix_shape
        vars(self).pop("addressable_alias", None)

    def data_ptr(self) -> int:
        _raise_address_error()

    def untyped_storage(self) -> torch.UntypedStorage:
        storage = super().untyped_storage()  # a placeholder
        storage.data_ptr = _raise_address_error  # type: ignore[method-assign]
        return storage

    def __dlpack__(self, *arguments: Any, **options: Any) -> Any:
        _raise_address_error()

    def share_memory_(self) -> Self:
        self.blocks.share_memory_()
        return self

    def is_shared(self) -> bool:
        return self.blocks.is_shared()

    def tolist(self) -> Any:
        return self.unshuffle().tolist()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"PreshuffledWeight(shape={list(self.shape)}, dtype={self.dtype}, device='{self.device}')"

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A file holds the plain weight, so it loads on any device and without jitgemm."""
        return self._copy_autograd_state(self.unshuffle()).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self._copy_autograd_state(self.map_blocks(Tensor.clone))

    def _copy_autograd_state(self, tensor: Tensor) -> Tensor:
        if isinstance(self, torch.nn.Parameter):
            return torch.nn.Parameter(tensor, self.requires_grad)
        return tensor.requires_grad_(self.requires_grad)


class AddressableWeight(PreshuffledWeight):
    """Whole preshuffled matrices or their transposes, with the address of their blocks. Only planners receive one.

    Its type, shape and strides determine the layout, so the plan cache guards it like any other tensor.
    """

    def __init__(self, blocks: Tensor, *arguments: Any) -> None:
        self.data_ptr, self.untyped_storage = blocks.data_ptr, blocks.untyped_storage  # type: ignore[method-assign]

    def get_layout(self) -> Layout:
        if not self.has_whole_matrices():
            raise PlainWeightRequired(PARTIAL_VIEW_REASON)
        return Layout.make_preshuffled(*self.matrix_shape, stacked=len(self.blocks) > 1)


def has_address(blocks: Tensor) -> bool:
    """False for meta tensors and for the subclasses that tracers use."""
    return type(blocks) in (Tensor, torch.nn.Parameter) and not blocks.is_meta


def get_kernel_operand(value: Any) -> Any:
    """Return the addressable alias of a preshuffled weight that has one, and any other value unchanged."""
    return alias if type(value) is PreshuffledWeight and (alias := value.addressable_alias) is not None else value


def unshuffle_if_preshuffled(value: Any) -> Any:
    return value.unshuffle() if isinstance(value, PreshuffledWeight) else value


def _raise_address_error() -> NoReturn:
    raise RuntimeError(
        "a preshuffled weight has no data pointer, because other libraries would read its memory as a plain weight; "
        "pass weight.unshuffle() to them"
    )


def _create_views(operator: Any, weight: PreshuffledWeight, *args: Any, **kwargs: Any) -> Any:
    """Run the view operator on a meta tensor, to get the shape, strides and storage offset of each result."""

    def create_view(layout: Tensor) -> Tensor:
        if layout.dtype.itemsize != 1:
            raise TypeError(f"a preshuffled weight cannot be viewed as {layout.dtype}; view weight.unshuffle() instead")
        blocks = weight.blocks if layout.dtype == weight.dtype else weight.blocks.view(layout.dtype)
        view = PreshuffledWeight(blocks, weight.matrix_shape, layout.shape, layout.stride(), layout.storage_offset())
        return get_kernel_operand(view) if type(weight) is AddressableWeight else view

    storage_size = len(weight.blocks) * math.prod(weight.matrix_shape)
    with torch_internals.disable_dispatch_modes():
        layout = torch.empty(storage_size, dtype=weight.dtype, device="meta")
        layouts = operator(layout.as_strided(weight.shape, weight.stride(), weight.storage_offset()), *args, **kwargs)
    return torch_internals.tree_map_only(Tensor, create_view, layouts)


def _run_on_plain_values(operator: Any, *args: Any, **kwargs: Any) -> Any:
    plain_values: dict[int, Tensor] = {}

    def read_values(weight: PreshuffledWeight) -> Tensor:
        if id(weight) not in plain_values:
            plain_values[id(weight)] = weight.unshuffle()
        return plain_values[id(weight)]

    plain_args, plain_kwargs = torch_internals.tree_map_only(PreshuffledWeight, read_values, (args, kwargs))
    result = operator(*plain_args, **plain_kwargs)
    for weight in list_written_wrappers(operator, args, kwargs, result):
        if (values := plain_values.get(id(weight))) is not None:
            weight.store_values(values)
            result = weight if result is values else result
    return result


def _detach_weight(operator: Any, weight: PreshuffledWeight) -> Tensor:
    return PreshuffledWeight(weight.blocks, weight.matrix_shape, weight.shape, weight.stride(), weight.storage_offset())


def _copy_weight(operator: Any, weight: PreshuffledWeight, **options: Any) -> Tensor:
    """A clone or a move of whole matrices keeps the layout. A cast returns a plain tensor."""
    if options.get("dtype") not in (None, weight.dtype) or not weight.has_whole_matrices():
        return operator(weight.unshuffle(), **options)
    return weight.map_blocks(lambda blocks: operator(blocks, **options | {"memory_format": torch.contiguous_format}))


def _copy_values(operator: Any, destination: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    """Unlike other writes, it does not read the destination, so reloading a weight needs fewer temporary copies."""
    source = unshuffle_if_preshuffled(source)
    if not isinstance(destination, PreshuffledWeight):
        return operator(destination, source, non_blocking)
    destination.store_values(source)
    return destination


def _run_on_blocks(operator: Any, weight: PreshuffledWeight, *args: Any, **kwargs: Any) -> Any:
    return operator(weight.blocks, *args, **kwargs)


# ops/preshuffle.py adds jitgemm's custom ops.
OPERATOR_HANDLERS: dict[Any, Callable[..., Any]] = {
    aten.detach.default: _detach_weight,
    aten.clone.default: _copy_weight,
    aten.copy_.default: _copy_values,
    torch_internals.to_copy_operator: _copy_weight,
    aten.new_empty.default: _run_on_blocks,
    aten.new_full.default: _run_on_blocks,
    aten.record_stream.default: _run_on_blocks,
}
