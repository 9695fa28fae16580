"""Bit-exact floating-point operations and formats, where NumPy's behavior differs from the GPU's."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from jitgemm.emulator.isa.operands import F16, F32, I64, U16, U32

F64 = np.dtype(np.float64)
SMALLEST_NORMAL = 2.0**-126


def _view_bits(value: np.ndarray) -> np.ndarray:
    return value.view(f"u{value.itemsize}")


def _get_quiet_bit(value: np.ndarray) -> int:
    return 1 << np.finfo(value.dtype).nmant - 1


def quiet_nans(value: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(value), (_view_bits(value) | _get_quiet_bit(value)).view(value.dtype), value)


def _is_signaling(value: np.ndarray) -> np.ndarray:
    return np.isnan(value) & (_view_bits(value) & _get_quiet_bit(value) == 0)


def flush_denormals(value: np.ndarray) -> np.ndarray:
    """Replace fp32 denormals with signed zeros."""
    return np.where(np.abs(value) < SMALLEST_NORMAL, np.copysign(np.float32(0), value), value)


def _add_rounding_to_odd(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return a float64 sum that rounds to any narrower format as the exact sum would."""
    total = a + b
    rounded_b = total - a
    error = (a - (total - rounded_b)) + (b - rounded_b)
    needs_adjustment = (np.abs(error) > 0) & (total.view(I64) & 1 == 0)
    return np.nextafter(total, error * np.inf, out=total, where=needs_adjustment)


def compute_fma(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    """Return a * b + c with one rounding, for fp32 and fp16, whose products are exact in float64."""
    return _add_rounding_to_odd(a.astype(F64) * b, c.astype(F64)).astype(c.dtype)


def _select_operand(a: np.ndarray, b: np.ndarray, take_a: np.ndarray) -> np.ndarray:
    """Select `a` where `take_a`, else `b`. A quiet NaN is ignored, and a signaling NaN propagates."""
    if not (np.isnan(a).any() or np.isnan(b).any()):
        return np.where(take_a, a, b)
    number = np.where(~np.isnan(a) & (take_a | np.isnan(b)), a, b)
    return quiet_nans(np.where(_is_signaling(a), a, np.where(_is_signaling(b), b, number)))


def compute_minimum(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return _select_operand(a, b, (a < b) | (a == b) & np.signbit(a))


def compute_maximum(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return _select_operand(a, b, (a > b) | (a == b) & np.signbit(b))


def compute_median(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    maximum = compute_maximum(compute_maximum(a, b), c)
    median = np.where(
        maximum == a, compute_maximum(b, c), np.where(maximum == b, compute_maximum(a, c), compute_maximum(a, b))
    )
    return np.where(np.isnan(a) | np.isnan(b) | np.isnan(c), compute_minimum(compute_minimum(a, b), c), median)


def clamp_to_unit_interval(value: np.ndarray) -> np.ndarray:
    """The `clamp` modifier: to [0, 1], with NaN as 0."""
    return np.where(value > 0, np.minimum(value, 1), 0).astype(value.dtype)


def match_float_classes(value: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """In `classes`, bits 0 and 1 are signaling and quiet NaN, and bits 2 to 9 are the classes from -inf to +inf."""
    magnitude = np.abs(value)
    rank = (magnitude > 0).astype(int) + (magnitude >= np.finfo(value.dtype).smallest_normal) + np.isinf(magnitude)
    index = np.where(np.isnan(value), ~_is_signaling(value), np.where(np.signbit(value), 5 - rank, 6 + rank))
    return classes >> index & 1 == 1


def convert_to_integer(value: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Truncates and saturates; NaN gives 0."""
    limits = np.iinfo(dtype)
    return np.where(np.isnan(value), 0, np.clip(value.astype(F64), limits.min, limits.max)).astype(dtype)


def _get_exponent(value: np.ndarray) -> np.ndarray:
    return (value.view(U32) >> 23 & 255).astype(int)


def scale_division_operand(
    value: np.ndarray, denominator: np.ndarray, numerator: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Implement v_div_scale: return `value` scaled to avoid overflow and denormals, and whether to rescale later."""
    is_denominator, is_numerator = value == denominator, value == numerator
    large_denominator = np.abs(denominator) > 1 / SMALLEST_NORMAL
    denormal_quotient = np.abs(numerator.astype(F64) / denominator) < SMALLEST_NORMAL
    cases = (  # (condition, power of two, flag); the first true condition applies
        (_get_exponent(numerator) - _get_exponent(denominator) >= 96, 64 * is_denominator, True),
        (np.abs(denominator) < SMALLEST_NORMAL, 64, False),
        (large_denominator & denormal_quotient, -64 * is_denominator, True),
        (large_denominator, -64, False),
        (denormal_quotient, 64 * is_numerator, True),
        (_get_exponent(numerator) <= 23, 64, False),
    )
    scaled, flag = value, np.zeros(1, bool)
    for condition, power, sets_flag in reversed(cases):
        if condition.any():
            scaled, flag = np.where(condition, np.ldexp(value, power), scaled), np.where(condition, sets_flag, flag)
    has_zero_operand = (numerator == 0) | (denominator == 0)
    return np.where(has_zero_operand, np.float32("nan"), scaled), flag & ~has_zero_operand


def refine_quotient(a: np.ndarray, b: np.ndarray, quotient: np.ndarray, scaled: np.ndarray) -> np.ndarray:
    """Implement v_div_fmas: the last refinement step, which undoes the operand scaling before it rounds."""
    factor = np.where(scaled, np.where(_get_exponent(quotient) >= 127, 2.0**64, 2.0**-64), 1.0)
    return _add_rounding_to_odd(a.astype(F64) * b, quotient.astype(F64)) * factor


def fix_up_quotient(quotient: np.ndarray, denominator: np.ndarray, numerator: np.ndarray) -> np.ndarray:
    ieee_quotient = numerator / denominator
    is_special_case = ~np.isfinite(numerator) | ~np.isfinite(denominator) | (numerator == 0) | (denominator == 0)
    underflows = _get_exponent(numerator) - _get_exponent(denominator) < -150
    magnitude = np.where(underflows, np.float32(0), np.where(np.isfinite(quotient), quotient, np.float32("inf")))
    return np.where(
        is_special_case,
        np.where(np.isnan(numerator), quiet_nans(numerator), ieee_quotient),
        np.copysign(magnitude, ieee_quotient),
    )


def convert_to_float16(value: np.ndarray) -> np.ndarray:
    return quiet_nans(value).astype(F16)


def convert_to_float16_toward_zero(value: np.ndarray) -> np.ndarray:
    """Return the result's bit pattern."""
    nearest = convert_to_float16(value)
    return nearest.view(U16).astype(U32) - (np.abs(nearest) > np.abs(value))


def convert_to_bfloat16(value: np.ndarray) -> np.ndarray:
    """Return the result's bit pattern."""
    bits = value.view(U32)
    return np.where(np.isnan(value), bits | 0x400000, bits + 0x7FFF + (bits >> 16 & 1)) >> 16


@dataclass(frozen=True)
class Float8Format:
    mantissa_bits: int
    bias: int
    max_finite_code: int  # the encoding of the largest finite value
    unsigned_zero: bool  # the "fnuz" formats, which encode their only NaN as -0
    has_infinity: bool = False

    @property
    @cache  # noqa: B019 (there are only four formats)
    def values(self) -> np.ndarray:
        """The fp32 value of each encoding."""
        exponent, mantissa = np.divmod(np.arange(128), 1 << self.mantissa_bits)
        significand = mantissa + ((exponent > 0) << self.mantissa_bits)
        magnitudes = significand * 2.0 ** (np.maximum(exponent, 1) - self.bias - self.mantissa_bits)
        magnitudes[self.max_finite_code + 1 :] = np.nan
        if self.has_infinity:
            magnitudes[self.max_finite_code + 1] = np.inf
        values = np.concatenate([magnitudes, -magnitudes]).astype(F32)
        if self.unsigned_zero:
            values[0x80] = np.nan
        return values

    @property
    @cache  # noqa: B019 (there are only four formats)
    def pairs(self) -> np.ndarray:
        """Two fp32 values in a uint64 for each pair of encodings in a uint16, which halves the number of lookups."""
        return self.values[np.arange(2**16, dtype=U16).view(np.uint8)].view(np.uint64)

    def encode_values(self, value: np.ndarray) -> np.ndarray:
        """Round to nearest even. Overflow does not saturate: it gives infinity if the format has one, else NaN."""
        magnitude = np.fmin(np.abs(value), np.float32(2**20))
        exponent = np.maximum(_get_exponent(magnitude) - 127, 1 - self.bias)
        steps = np.rint(np.ldexp(magnitude, (self.mantissa_bits - exponent).astype(np.int32))).astype(int)
        code = (exponent + self.bias - 1 << self.mantissa_bits) + steps
        sign = np.signbit(value) << 7
        if self.unsigned_zero:
            return np.where(code > self.max_finite_code, 0x80, np.where(code == 0, 0, code | sign)).astype(U32)
        return (np.where(np.isnan(value), 0x7F, np.minimum(code, self.max_finite_code + 1)) | sign).astype(U32)


FLOAT8_FORMATS = {
    "gfx942": {
        "fp8": Float8Format(3, 8, 0x7F, unsigned_zero=True),
        "bf8": Float8Format(2, 16, 0x7F, unsigned_zero=True),
    },
    "gfx950": {
        "fp8": Float8Format(3, 7, 0x7E, unsigned_zero=False),
        "bf8": Float8Format(2, 15, 0x7B, unsigned_zero=False, has_infinity=True),
    },
}
