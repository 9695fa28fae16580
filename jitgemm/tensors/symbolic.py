"""A tensor's metadata without its memory, on which validation and planning can be traced."""

import math
from collections.abc import Sequence
from typing import Any

import torch


class SymbolicTensor:
    """Sizes and strides are integers or `SymbolicInt`. An operation that would copy the values raises ValueError.

    `isinstance(value, torch.Tensor)` is true, but no torch function accepts it, so no dependency escapes the trace.
    """

    __class__ = torch.Tensor  # type: ignore[assignment]
    layout, is_nested = torch.strided, False

    def __init__(
        self, shape: Sequence[Any], strides: Sequence[Any], dtype: torch.dtype, device: torch.device, misalignment: int
    ) -> None:
        self.shape, self._strides, self.dtype, self.device = tuple(shape), tuple(strides), dtype, device
        self._misalignment = misalignment

    def data_ptr(self) -> int:
        """Return the address bits that a plan can depend on."""
        return self._misalignment

    def dim(self) -> int:
        return len(self.shape)

    def element_size(self) -> int:
        return self.dtype.itemsize

    def numel(self) -> Any:
        return math.prod(self.shape)

    def stride(self) -> tuple[Any, ...]:
        return self._strides

    def new_empty(self, shape: Sequence[Any], dtype: torch.dtype) -> "SymbolicTensor":
        return SymbolicTensor(shape, get_contiguous_strides(shape), dtype, self.device, 0)

    def to(self, dtype: torch.dtype) -> "SymbolicTensor":
        if dtype != self.dtype:
            raise ValueError(f"converting {self.dtype} to {dtype} is a copy")
        return self

    def float(self) -> "SymbolicTensor":
        return self.to(torch.float32)

    def is_contiguous(self) -> bool:
        axes = zip(self.shape, self._strides, get_contiguous_strides(self.shape), strict=True)
        return all(size == 1 or stride == expected for size, stride, expected in axes)

    def contiguous(self) -> "SymbolicTensor":
        if not self.is_contiguous():
            raise ValueError("making a strided tensor contiguous is a copy")
        return self

    def expand(self, *sizes: Any) -> "SymbolicTensor":
        shape = _parse_shape(sizes)
        axes = [(1, 0)] * (len(shape) - self.dim()) + list(zip(self.shape, self._strides, strict=True))
        return self._make_view(shape, [0 if size == 1 else stride for size, stride in axes])

    def reshape(self, *sizes: Any) -> "SymbolicTensor":
        """Follows `at::detail::computeStride` for a non-empty tensor, except for the strides of size-1 axes."""
        shape = _parse_shape(sizes)
        if self.numel() != math.prod(shape) or not self.numel():
            raise ValueError("only a non-empty tensor can be reshaped, to explicit sizes")
        axes = [(size, stride) for size, stride in zip(self.shape, self._strides, strict=True) if size != 1]
        strides = []
        run_length, run_stride, used_length = 1, 1, 1  # of the current run of evenly spaced elements
        for size in reversed(shape):
            if size != 1 and used_length == run_length:
                (run_length, run_stride), used_length = axes.pop(), 1
            strides.append(used_length * run_stride)
            used_length *= size
            while used_length > run_length:
                outer_size, outer_stride = axes.pop()
                if outer_stride != run_length * run_stride:
                    raise ValueError("merging axes with these strides is a copy")
                run_length *= outer_size
        return self._make_view(shape, strides[::-1])

    view = reshape

    def t(self) -> "SymbolicTensor":
        return self._make_view(self.shape[::-1], self._strides[::-1])

    @property
    def mT(self) -> "SymbolicTensor":
        shape, strides = ((*values[:-2], values[-1], values[-2]) for values in (self.shape, self._strides))
        return self._make_view(shape, strides)

    def narrow(self, dim: int, start: int, length: Any) -> "SymbolicTensor":
        if start or length > self.shape[dim]:
            raise ValueError("only a prefix of an axis has the same address")
        shape = list(self.shape)
        shape[dim] = length
        return self._make_view(shape, self._strides)

    def _make_view(self, shape: Sequence[Any], strides: Sequence[Any]) -> "SymbolicTensor":
        return SymbolicTensor(shape, strides, self.dtype, self.device, self._misalignment)


def get_contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    strides, element_count = [], 1
    for size in reversed(shape):
        strides.append(element_count)
        element_count *= size or 1
    return tuple(reversed(strides))


def _parse_shape(sizes: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(sizes[0]) if len(sizes) == 1 and isinstance(sizes[0], tuple) else sizes
