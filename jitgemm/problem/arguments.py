"""Kernel arguments as named tuples. Field names and order are those of the structs in kernel_src.

A kernel's struct starts with its operands, the pointers and floats that change with each call. Its int64 fields
follow, and are constant for a launch configuration.
"""

import struct
from typing import Any, NamedTuple

from jitgemm.problem.gemm import SCALE_BLOCK, GemmProblem, ScaleLayout

# `enum FloatType` in kernel_src/portable.h
FLOAT_CODES = {"float32": 0, "bfloat16": 1, "float16": 2, "float8_e8m0fnu": 3}
MODE_CODES = {"dense": 0, "batched": 1, "grouped": 2, "masked": 3}  # `enum Mode` in kernel_src/gemm.h


class GemmOperands(NamedTuple):
    """The pointers and floats of `struct Gemm` in kernel_src/gemm.h.

    The launcher passes a plain tuple in this order, because constructing a named tuple would slow down every call.
    """

    x: int
    w: int
    x_scale: int
    w_scale: int
    bias: int
    out: int
    group_sizes: int
    workspace: int
    x_scale_value: float  # read if `x_scale` is null
    w_scale_value: float


class ScaleIntegers(NamedTuple):
    """`struct ScaleLayout` in kernel_src/gemm.h."""

    row_stride: int
    column_stride: int
    group_stride: int
    row_shift: int
    type: int


class GemmIntegers(NamedTuple):
    """The int64 fields of `struct Gemm` in kernel_src/gemm.h."""

    m: int
    n: int
    k: int
    mode: int
    groups: int
    group_sizes_bytes: int
    x_row_stride: int
    x_group_stride: int
    w_row_stride: int
    w_group_stride: int
    out_row_stride: int
    out_column_stride: int
    out_group_stride: int
    out_type: int
    bias_stride: int
    bias_group_stride: int
    bias_type: int
    x_scales: ScaleIntegers
    w_scales: ScaleIntegers


def make_operand_struct(operands_type: type[tuple[Any, ...]]) -> struct.Struct:
    """Return the binary format of a named tuple whose `int` fields are pointers and whose `float` fields are fp32."""
    format_codes = {int: "N", float: "f"}
    return struct.Struct("".join(format_codes[field_type] for field_type in operands_type.__annotations__.values()))


OPERANDS = make_operand_struct(GemmOperands)


def flatten_integers(integers: tuple[Any, ...]) -> tuple[int, ...]:
    """Expand nested named tuples in field order, which is the memory layout of nested structs."""
    flattened: list[int] = []
    for value in integers:
        if isinstance(value, tuple):
            flattened += flatten_integers(value)
        else:
            flattened.append(value)
    return tuple(flattened)


def make_gemm_arguments(problem: GemmProblem) -> GemmIntegers:
    return GemmIntegers(
        m=problem.m,
        n=problem.n,
        k=problem.k,
        mode=MODE_CODES["masked" if problem.is_masked else problem.mode],
        groups=problem.groups,
        group_sizes_bytes=problem.group_sizes_bytes,
        x_row_stride=problem.x.row_stride,
        x_group_stride=problem.x.group_stride,
        w_row_stride=problem.w.row_stride,
        w_group_stride=problem.w.group_stride,
        out_row_stride=problem.out.row_stride,
        out_column_stride=problem.out.column_stride,
        out_group_stride=problem.out.group_stride,
        out_type=FLOAT_CODES[problem.out_dtype],
        bias_stride=problem.bias.column_stride,
        bias_group_stride=problem.bias.group_stride,
        bias_type=FLOAT_CODES[problem.bias_dtype or "float32"],
        x_scales=make_scale_integers(problem.x_scale),
        w_scales=make_scale_integers(problem.w_scale),
    )


def make_scale_integers(scale: ScaleLayout) -> ScaleIntegers:
    return ScaleIntegers(
        row_stride=scale.layout.row_stride,
        column_stride=scale.layout.column_stride,
        group_stride=scale.layout.group_stride,
        row_shift=SCALE_BLOCK.bit_length() - 1 if scale.kind == "block" else 0,
        type=FLOAT_CODES[scale.dtype],
    )
