"""The exact test of whether two strided tensors share memory."""

from functools import lru_cache
from types import SimpleNamespace

import numpy as np
import torch

_Geometry = tuple[tuple[int, ...], tuple[int, ...], int]  # the shape, the strides and the element size

_BASE_ADDRESS = 1 << 60  # never dereferenced
_MAX_WORK = 1 << 20  # the problem is NP-complete, but slices of one buffer take a few steps


def tensors_overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Strided tensors may interleave without sharing a byte. If that cannot be decided, they count as overlapping."""
    return _geometries_overlap(
        (first.shape, first.stride(), first.element_size()),
        (second.shape, second.stride(), second.element_size()),
        second.data_ptr() - first.data_ptr(),
    )


@lru_cache(maxsize=1024)
def _geometries_overlap(first: _Geometry, second: _Geometry, byte_offset: int) -> bool:
    first_array, second_array = _describe_array(first, 0), _describe_array(second, byte_offset)
    return bool(np.may_share_memory(first_array, second_array, max_work=_MAX_WORK))  # type: ignore[call-arg,arg-type,unused-ignore]


def _describe_array(geometry: _Geometry, byte_offset: int) -> np.ndarray:
    shape, strides, element_size = geometry
    interface = {
        "version": 3,
        "data": (_BASE_ADDRESS + byte_offset, True),
        "typestr": f"|V{element_size}",
        "shape": tuple(shape),
        "strides": tuple(stride * element_size for stride in strides),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
