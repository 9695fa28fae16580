"""`SymbolicTensor` creates the same views as torch."""

import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from jitgemm.tensors.symbolic import SymbolicTensor


def list_strides(tensor):
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


@settings(max_examples=200)
@given(st.lists(st.tuples(st.sampled_from([1, 2, 3, 4]), st.sampled_from([0, 1, 2, 3, 4, 6, 8, 12])), max_size=3))
def test_reshape_matches_torch_view(axes):
    shape, strides = [size for size, _ in axes], [stride for _, stride in axes]
    tensor = torch.empty(128).as_strided(shape, strides)
    symbolic = SymbolicTensor(shape, strides, tensor.dtype, tensor.device, 0)
    assert symbolic.is_contiguous() == tensor.is_contiguous()
    divisors = [size for size in range(1, tensor.numel() + 1) if tensor.numel() % size == 0]
    for new_shape in itertools.product(divisors, repeat=3):
        if math.prod(new_shape) != tensor.numel():
            continue
        reshaped = tensor.reshape(new_shape)
        if reshaped.data_ptr() == tensor.data_ptr():
            assert list_strides(symbolic.reshape(new_shape)) == list_strides(reshaped)
        else:
            with pytest.raises(ValueError, match="is a copy"):
                symbolic.reshape(new_shape)
