"""Integer arithmetic that scalar and vector instructions share."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jitgemm.emulator.isa.operands import I64, U32, U64

_REVERSED_BYTES = np.array([int(f"{byte:08b}"[::-1], 2) for byte in range(256)], np.uint8)
_BYTE_POPCOUNTS = np.array([byte.bit_count() for byte in range(256)], np.uint8)

COMPARISONS: dict[str, Callable[..., Any]] = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lg": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}


def _wrap_shift_amount(value: np.ndarray, amount: np.ndarray) -> np.ndarray:
    return (amount & 8 * value.itemsize - 1).astype(value.dtype, copy=False)


def shift_left(value: np.ndarray, amount: np.ndarray) -> np.ndarray:
    return value << _wrap_shift_amount(value, amount)


def shift_right(value: np.ndarray, amount: np.ndarray) -> np.ndarray:
    return value >> _wrap_shift_amount(value, amount)


def extract_bit_field(value: np.ndarray, offset: np.ndarray, width: np.ndarray) -> np.ndarray:
    """Return `width` bits at `offset`, sign-extended if `value` is signed."""
    unused_bits = (8 * value.itemsize - np.minimum(width, 8 * value.itemsize)).astype(value.dtype)
    return (shift_right(value, offset) << unused_bits) >> unused_bits  # NumPy defines shifts by the full width


def make_bit_mask(width: np.ndarray, offset: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return shift_left(shift_left(np.ones(1, dtype), width) - 1, offset)


def add_with_carry(a: np.ndarray, b: np.ndarray, carry: np.ndarray | int = 0) -> tuple[np.ndarray, np.ndarray]:
    total = a.astype(I64) + b + carry
    return total, total > 0xFFFFFFFF


def subtract_with_borrow(a: np.ndarray, b: np.ndarray, borrow: np.ndarray | int = 0) -> tuple[np.ndarray, np.ndarray]:
    total = a.astype(I64) - b - borrow
    return total, total < 0


def multiply_wide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    wide_dtype = I64 if a.dtype.kind == "i" else U64
    return a.astype(wide_dtype) * b.astype(wide_dtype)


def multiply_high(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return multiply_wide(a, b) >> 32


def _view_bytes(value: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(value).view(np.uint8).reshape(*value.shape, value.itemsize)


def reverse_bits(value: np.ndarray) -> np.ndarray:
    return _REVERSED_BYTES[_view_bytes(value.byteswap())].view(value.dtype)[..., 0]


def count_ones(value: np.ndarray) -> np.ndarray:
    return _BYTE_POPCOUNTS[_view_bytes(value)].sum(axis=-1, dtype=U32)


def count_trailing_zeros(value: np.ndarray) -> np.ndarray:
    """Return 0xFFFFFFFF for zero, as the two functions below do."""
    return np.where(value == 0, np.uint32(0xFFFFFFFF), count_ones(~value & value - 1))


def count_leading_zeros(value: np.ndarray) -> np.ndarray:
    return count_trailing_zeros(reverse_bits(value))


def count_leading_sign_bits(value: np.ndarray) -> np.ndarray:
    return count_leading_zeros(value ^ value >> 8 * value.itemsize - 1)
