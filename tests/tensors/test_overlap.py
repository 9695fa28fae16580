"""`tensors_overlap`, compared with the sets of byte addresses."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from jitgemm.tensors.overlap import tensors_overlap

BUFFER = torch.empty(1024, dtype=torch.uint8)


@st.composite
def draw_view(draw):
    axes = draw(st.lists(st.tuples(st.integers(1, 4), st.integers(0, 12)), max_size=3))
    elements = BUFFER.view(draw(st.sampled_from([torch.uint8, torch.bfloat16, torch.float32])))
    return elements.as_strided([size for size, _ in axes], [stride for _, stride in axes], draw(st.integers(0, 12)))


def list_byte_offsets(view):
    indices = torch.arange(1024).as_strided(view.shape, view.stride(), view.storage_offset()).flatten().tolist()
    return {index * view.element_size() + byte for index in indices for byte in range(view.element_size())}


@settings(max_examples=200)
@given(draw_view(), draw_view())
def test_tensors_overlap_matches_byte_sets(first, second):
    assert tensors_overlap(first, second) == bool(list_byte_offsets(first) & list_byte_offsets(second))
