"""A compiled path returns the traced function's result, or None."""

import functools
from typing import NamedTuple

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jitgemm.problem.gemm import ceil_div, round_up
from jitgemm.problem.tracing import trace_path


class Result(NamedTuple):
    name: str
    values: tuple


def compute_result(a, b):
    name = f"width_{min(a, 2)}" if a == b else "different"
    values = (ceil_div(a, 4), round_up(b, 3) % 5, 7 - a, 1 << (b & 3), max(a, b) >> 1, (a | 1).bit_length(), a <= 6)
    return Result(name, (*values, a * 0, 9 // b if b else "zero", ("x", "y")[a % 2]))


@given(st.tuples(st.integers(0, 12), st.integers(0, 12)))
def test_trace_path_matches_function_on_every_accepted_input(traced_inputs):
    path = trace_path(compute_result, traced_inputs)
    assert type(path(*traced_inputs)) is Result
    for inputs in ((a, b) for a in range(13) for b in range(13)):
        assert path(*inputs) in (None, compute_result(*inputs))


def test_trace_path_accepts_other_inputs_on_same_path():
    assert trace_path(compute_result, (8, 3))(1000, 77) == compute_result(1000, 77)


@pytest.mark.parametrize(
    "function", [lambda a: a / 2, lambda a: a < 1.5, lambda a: ([a],), functools.cache(lambda a: a)]
)
def test_trace_path_rejects_unrecorded_operation(function):
    with pytest.raises(TypeError):
        trace_path(function, (3,))
