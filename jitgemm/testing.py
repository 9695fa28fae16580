"""Test utilities for FP8 code: a float64 reference and a per-row comparison."""

import math

import torch

from jitgemm.tensors import reference, views
from jitgemm.tensors.formats import check_not_freed
from jitgemm.tensors.validation import Operands, check_gemm

# Hopper's accurate accumulation has a relative error up to 0.0006. Truncating to bf16 instead of rounding gives 0.0012.
ACCUMULATION_ERROR = 0.001
# With fewer values, cancellation can make all of them small without reducing their accumulation error.
MIN_SAMPLE_SIZE = 16


def reference_gemm(
    x: torch.Tensor,
    w: torch.Tensor,
    x_scale: torch.Tensor | float = 1.0,
    w_scale: torch.Tensor | float = 1.0,
    bias: torch.Tensor | None = None,
) -> torch.Tensor:
    """Return the expected result of `jitgemm.gemm`, or of `batched_gemm` for a 3-D `w`, in float64."""
    check_not_freed(bias=bias)
    operands = Operands(x, w, x_scale, w_scale)
    signature = check_gemm("batched" if w.dim() == 3 else "dense", operands, None)
    result = x.new_zeros(signature.out_shape, dtype=torch.float64)
    if not signature.is_empty:
        batched = views.make_batched_views(signature, operands, result)
        result = reference.compute_gemm(batched, torch.float64).view_as(result)
    return result if bias is None else result + (bias[:, None] if bias.dim() == 2 and w.dim() == 3 else bias).double()


def assert_close(actual: torch.Tensor, expected: torch.Tensor, *, tolerance: float | None = None) -> None:
    """Raise AssertionError unless every row of `actual` equals `expected`'s within the rounding of their dtypes.

    `tolerance` is the relative L2 error that a row may have beyond rounding; the default allows only for
    accurate FP8 accumulation. NaN and infinity must be at the same indices.
    """
    __tracebackhide__ = True
    for name, tensor in (("actual", actual), ("expected", expected)):
        if not isinstance(tensor, torch.Tensor) or not tensor.is_floating_point():
            raise TypeError(f"{name} must be a floating-point tensor, not {getattr(tensor, 'dtype', type(tensor))}")
    if tolerance is not None and not tolerance >= 0:
        raise ValueError(f"tolerance is {tolerance}; use zero or a positive number")
    if actual.shape != expected.shape:
        raise AssertionError(f"the shape is {list(actual.shape)}, expected {list(expected.shape)}")
    if actual.numel() == 0:
        return
    if tolerance is None:
        tolerance = ACCUMULATION_ERROR * max(1, MIN_SAMPLE_SIZE / actual.numel())

    width = actual.shape[-1] if actual.dim() else 1
    actual_rows, expected_rows = (
        tensor.detach().to(actual.device).double().reshape(-1, width) for tensor in (actual, expected)
    )
    # Infinity is correct where the expected value overflows actual's dtype.
    overflows = actual_rows.isinf() & (
        expected_rows * actual_rows.sign() * (1 + tolerance) > torch.finfo(actual.dtype).max
    )
    is_finite = actual_rows.isfinite() & expected_rows.isfinite()
    if (is_mismatch := ~(is_finite | overflows | (actual_rows.isnan() & expected_rows.isnan()))).any():
        row, column = is_mismatch.nonzero()[0].tolist()
        raise AssertionError(
            f"NaN or infinity does not match in {int(is_mismatch.sum())} elements. The first is in row "
            f"{_format_row_index(row, actual.shape)}, {_format_mismatch(actual_rows, expected_rows, row, column)}"
        )

    actual_rows, expected_rows = actual_rows.where(is_finite, 0), expected_rows.where(is_finite, 0)
    excess_error = (
        (actual_rows - expected_rows).abs()
        - _compute_half_ulp(actual_rows, actual.dtype)
        - _compute_half_ulp(expected_rows, expected.dtype)
    ).clamp(min=0)
    norms = expected_rows.norm(dim=1)
    if width < MIN_SAMPLE_SIZE:
        norms = norms.maximum(norms.square().mean().sqrt())
    errors = (excess_error.norm(dim=1) / norms).nan_to_num(nan=0.0, posinf=math.inf)
    if failure_count := int((errors > tolerance).sum()):
        row = int(errors.argmax())
        raise AssertionError(
            f"{failure_count} of {len(errors)} rows exceed the tolerance of {tolerance:.2g}. "
            f"The maximum relative error beyond {actual.dtype} rounding is {errors[row]:.2g}, "
            f"in row {_format_row_index(row, actual.shape)}; "
            f"see its {_format_mismatch(actual_rows, expected_rows, row, int(excess_error[row].argmax()))}"
        )


def _compute_half_ulp(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Return half an ULP of `dtype` at each value, which bounds its rounding error."""
    limits = torch.finfo(dtype)
    magnitudes = values.abs().clamp(min=limits.tiny)
    return magnitudes / magnitudes.frexp().mantissa * (limits.eps / 4)


def _format_row_index(row: int, shape: torch.Size) -> str:
    if len(shape) <= 2:
        return str(row)
    return str([int(index) for index in torch.unravel_index(torch.tensor(row), shape[:-1])])


def _format_mismatch(actual_rows: torch.Tensor, expected_rows: torch.Tensor, row: int, column: int) -> str:
    return f"column {column}: {actual_rows[row, column]:.6g}, expected {expected_rows[row, column]:.6g}"
