"""Validates a GEMM's arguments before anything is compiled or written."""

import math
from typing import Any, NamedTuple

import torch

from jitgemm.problem.gemm import Mode, check_limits
from jitgemm.tensors.formats import (
    FLOAT_DTYPES,
    FP8_DTYPES,
    QUANTIZE_HINT,
    check_dtype,
    check_not_freed,
    check_tensor,
    get_extent_bytes,
)
from jitgemm.tensors.overlap import tensors_overlap
from jitgemm.tensors.scales import (
    ScaleGranularity,
    ScaleLike,
    check_unambiguous,
    infer_scale_granularities,
    select_supported_pair,
)
from jitgemm.tensors.symbolic import SymbolicTensor


class Operands(NamedTuple):
    """A GEMM's arguments, in the order of the kernel's pointer arguments."""

    x: torch.Tensor
    w: torch.Tensor
    x_scale: ScaleLike
    w_scale: ScaleLike
    bias: torch.Tensor | None = None
    out: torch.Tensor | None = None
    group_sizes: torch.Tensor | None = None


OUT_INDEX = Operands._fields.index("out")
INPUT_INDICES = tuple(index for index in range(len(Operands._fields)) if index != OUT_INDEX)


class GemmSignature(NamedTuple):
    mode: Mode
    groups: int
    m: int
    n: int
    k: int
    x_scale: ScaleGranularity
    w_scale: ScaleGranularity
    out_shape: tuple[int, ...]
    out_dtype: torch.dtype

    @property
    def batches(self) -> int:
        """The number of matrices in x and in the result."""
        return self.groups if self.mode == "batched" else 1

    @property
    def is_empty(self) -> bool:
        return 0 in (self.groups, self.m, self.n, self.k)


_EXPECTED_SHAPES = {
    "dense": ("[..., K]", "[N, K]"),
    "batched": ("[B, M, K]", "[B, N, K]"),
    "grouped": ("[M, K]", "[G, N, K]"),
}


def check_gemm(mode: Mode, operands: Operands, out_dtype: torch.dtype | None) -> GemmSignature:
    x, w, x_scale, w_scale, bias, out, group_sizes = operands
    for name, matrix in (("x", x), ("w", w)):
        check_tensor(name, matrix, FP8_DTYPES, QUANTIZE_HINT)
    if x.dtype != w.dtype:
        raise TypeError(f"x is {x.dtype} but w is {w.dtype}; jitgemm.convert_fp8 changes the format")
    _check_shapes(mode, x, w)
    groups, n, k = (1, *w.shape) if mode == "dense" else w.shape
    m = x.shape[1] if mode == "batched" else math.prod(x.shape[:-1])
    check_limits(m, n, k, groups)

    x_granularities = infer_scale_granularities("x_scale", x_scale, x.shape, stacked=mode == "batched")
    if mode == "dense":
        check_unambiguous("x_scale", x_scale, "x", x.shape)
    w_granularities = infer_scale_granularities("w_scale", w_scale, w.shape, stacked=mode != "dense")
    if bias is not None:
        check_tensor("bias", bias, FLOAT_DTYPES)
        shapes = [(n,), (1, n), *([(groups, n), (groups, 1, n)] if mode != "dense" else [])]
        if tuple(bias.shape) not in shapes:
            expected = f"[{n}] or [{groups}, {n}]" if mode != "dense" else f"[{n}]"
            raise ValueError(f"bias has shape {list(bias.shape)}, but w has {n} rows; it must be {expected}")
    sizes_name = "row_counts" if mode == "batched" else "group_sizes"
    if mode == "grouped" or group_sizes is not None:
        check_tensor(sizes_name, group_sizes, (torch.int32, torch.int64))
        if group_sizes is not None and tuple(group_sizes.shape) != (groups,):
            raise ValueError(f"{sizes_name} has shape {list(group_sizes.shape)}, but w holds {groups} groups")

    out_shape = (*x.shape[:-1], n)
    out_dtype = check_output(out, out_shape, out_dtype)
    named_operands = operands._asdict()
    named_operands[sizes_name] = named_operands.pop("group_sizes")
    check_storage_and_devices(**named_operands)
    check_out_is_disjoint(**named_operands)
    return GemmSignature(
        mode, groups, m, n, k, *select_supported_pair(x_granularities, w_granularities, k), out_shape, out_dtype
    )


def check_storage_and_devices(**values: Any) -> None:
    """Check that every tensor lies within its storage and that all are on one device."""
    check_not_freed(**values)
    (first_name, device), *others = ((name, t.device) for name, t in values.items() if isinstance(t, torch.Tensor))
    for name, other_device in others:
        if other_device != device:
            hint = (
                "a meta tensor has no values yet" if "meta" in (device.type, other_device.type) else "move one of them"
            )
            raise ValueError(f"{first_name} is on {device} but {name} is on {other_device}; {hint}")


def check_out_is_disjoint(out: torch.Tensor | None, **inputs: Any) -> None:
    if out is None or type(out) is SymbolicTensor:  # the plan cache's guards check the addresses at each call
        return
    for name, value in inputs.items():
        if get_overlap_interval(out, value) and tensors_overlap(out, value):
            raise ValueError(f"out shares memory with {name}, which would be overwritten while it is read")


def get_overlap_interval(out: Any, value: Any) -> tuple[int, int] | None:
    """Return the start and stop of the values of `value.data_ptr() - out.data_ptr()` at which the extents intersect."""
    if not get_extent_bytes(out) or not get_extent_bytes(value):
        return None
    return 1 - get_extent_bytes(value), get_extent_bytes(out)


def _check_shapes(mode: Mode, x: torch.Tensor, w: torch.Tensor) -> None:
    has_valid_x_rank = {"dense": x.dim() >= 1, "batched": x.dim() == 3, "grouped": x.dim() == 2}[mode]
    actual = f"x is {list(x.shape)} and w is {list(w.shape)}"
    if not has_valid_x_rank or w.dim() != (2 if mode == "dense" else 3):
        raise ValueError("x must be {} and w {}, but {}".format(*_EXPECTED_SHAPES[mode], actual))
    if x.shape[-1] != w.shape[-1]:
        raise ValueError(
            f"x and w must end in the same K, but {actual}; w is {_EXPECTED_SHAPES[mode][1]}, as in nn.Linear"
        )
    if mode == "batched" and x.shape[0] != w.shape[0]:
        raise ValueError(f"x and w must start with the same batch size, but {actual}")


def check_output(out: torch.Tensor | None, shape: tuple[int, ...], dtype: torch.dtype | None) -> torch.dtype:
    if dtype is not None:
        check_dtype("out_dtype", dtype, FLOAT_DTYPES)
    if out is None:
        return dtype or torch.bfloat16
    check_out_matches(out, shape, dtype)
    extent = 1
    for stride, size in sorted(zip(out.stride(), out.shape, strict=True)):
        if size > 1 and stride < extent and out.numel():
            raise ValueError(
                f"out's elements overlap in memory (strides {list(out.stride())}); pass a tensor that is not expanded"
            )
        extent += (size - 1) * stride
    return out.dtype


def check_out_matches(out: torch.Tensor, shape: tuple[int, ...], dtype: torch.dtype | None) -> None:
    check_tensor("out", out, FLOAT_DTYPES)
    if dtype not in (None, out.dtype):
        raise TypeError(f"out is {out.dtype}, but the result dtype is {dtype}")
    if tuple(out.shape) != shape:
        raise ValueError(f"out has shape {list(out.shape)}, but the result has shape {list(shape)}")
