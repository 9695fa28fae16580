"""Bit-exact rounding, denormals, NaN handling and narrow formats."""

import numpy as np
import pytest
import torch
from probe_kernels import TARGETS, run_probe

NAN, INF = float("nan"), float("inf")
FORMATS = {
    ("gfx942", "fp8"): torch.float8_e4m3fnuz,
    ("gfx942", "bf8"): torch.float8_e5m2fnuz,
    ("gfx950", "fp8"): torch.float8_e4m3fn,
    ("gfx950", "bf8"): torch.float8_e5m2,
}


def evaluate_expression(expression, *columns, target="gfx942"):
    """Return the bits of `expression` for each row of the float columns x, y and z."""
    inputs = np.stack([np.asarray(column, np.float32) for column in (*columns, *columns, *columns)[:3]])
    body = f"""const i64 i = block * 256 + thread; if (i >= n) return;
      const float x = bits_as_float(in[i]), y = bits_as_float(in[n + i]), z = bits_as_float(in[2 * n + i]);
      out[i] = {expression};"""
    count = inputs.shape[1]
    return run_probe(body, inputs, count, target, blocks=-(-count // 256), threads=256, n=count)


def assert_same_floats(actual, expected):
    actual, expected = (np.asarray(values, np.float32) for values in (actual, expected))
    np.testing.assert_array_equal(*(np.where(np.isnan(v), 1, v.view(np.uint32)) for v in (actual, expected)))


def make_rounding_boundaries():
    """Return every bf16 value, the fp16 and bf16 rounding ties above it, and the adjacent fp32 values."""
    ties = (np.arange(2**16, dtype=np.uint32) << 16)[:, None] + np.array([0, 0x1000, 0x8000], np.uint32)
    return np.concatenate([ties - 1, ties, ties + 1], axis=None).view(np.float32)


def test_division_matches_ieee_over_full_range():
    rng = np.random.default_rng(1)
    bits = rng.integers(0, 2**32, (2, 200_000), np.uint32)
    bits[:, ::2] &= 0xFFF00000  # short mantissas give exact quotients, and ties among the denormals
    numerator, denominator = bits.view(np.float32)
    with np.errstate(all="ignore"):
        assert_same_floats(
            evaluate_expression("float_as_bits(x / y)", numerator, denominator).view(np.float32),
            numerator / denominator,
        )


def test_fma_rounds_once():
    # x·y is 2⁻²⁴ - 2⁻⁷⁰. A float64 sum would drop the second term, producing a tie that rounds up to even.
    x, y, z = 1 + 2**-23, (1 - 2**-23) * 2**-24, 1 + 2**-23
    assert evaluate_expression("float_as_bits(__builtin_fmaf(x, y, z))", [x], [y], [z]).view(np.float32)[0] == z


@pytest.mark.parametrize(
    ("function", "expected"), [("fmaxf", [2, 2, NAN, 0.0, 0.0, INF]), ("fminf", [2, 2, NAN, -0.0, -0.0, 1])]
)
def test_min_max_ignore_nan_and_order_signed_zeros(function, expected):
    actual = evaluate_expression(
        f"float_as_bits(__builtin_{function}(x, y))", [NAN, 2, NAN, 0.0, -0.0, INF], [2, NAN, NAN, -0.0, 0.0, 1]
    )
    assert_same_floats(actual.view(np.float32), expected)


def test_med3_returns_minimum_for_nan():
    actual = evaluate_expression(
        "float_as_bits(__builtin_amdgcn_fmed3f(x, y, z))", [9, -9, 0.5, NAN], [-2] * 4, [2] * 4
    )
    assert_same_floats(actual.view(np.float32), [2, -2, 0.5, -2])


@pytest.mark.parametrize("target", TARGETS)
def test_16_bit_conversion_rounds_to_nearest_even(target):
    values = make_rounding_boundaries()
    expression = "convert_to_float16(x) | convert_to_bfloat16(x) << 16"
    halves = evaluate_expression(expression, values, target=target).view(np.int16).reshape(-1, 2)
    for actual, dtype in zip(torch.from_numpy(halves).T, (torch.float16, torch.bfloat16), strict=True):
        assert_same_floats(actual.view(dtype).float(), torch.from_numpy(values).to(dtype).float())


def test_fp16_widening_is_exact():
    codes = np.arange(2**16, dtype=np.uint32)
    actual = evaluate_expression("float_as_bits(convert_from_float16(float_as_bits(x)))", codes.view(np.float32)).view(
        np.float32
    )
    assert_same_floats(actual, codes.astype(np.uint16).view(np.float16))


@pytest.mark.parametrize(("target", "kind"), FORMATS)
def test_8_bit_conversion_rounds_to_nearest_even_without_saturating(target, kind):
    dtype, values = FORMATS[target, kind], make_rounding_boundaries()[::3].copy()
    convert = f"__builtin_amdgcn_cvt_pk_{kind}_f32"
    codes = evaluate_expression(f"{convert}(0.0f, x, {convert}(x, 1.0f, 0, false), true)", values, target=target)
    actual = torch.from_numpy(codes).view(dtype).reshape(-1, 4).float().numpy()

    expected = torch.from_numpy(values).to(dtype).float().numpy()
    if dtype == torch.float8_e4m3fn:  # some versions of torch saturate this one
        expected[np.abs(values) > 464] = NAN
    for column, expected_column in zip(actual.T, (expected, 1, 0, expected), strict=True):
        assert_same_floats(column.copy(), np.broadcast_to(np.float32(expected_column), column.shape))


@pytest.mark.parametrize(("target", "kind"), FORMATS)
def test_8_bit_widening_is_exact(target, kind):
    codes = np.arange(256, dtype=np.uint32)
    single, packed = (
        f"__builtin_amdgcn_cvt_f32_{kind}(float_as_bits(x), 2)",
        f"__builtin_amdgcn_cvt_pk_f32_{kind}(float_as_bits(y), true)",
    )
    columns = (codes << 16).view(np.float32), (codes << 24).view(np.float32)
    expected = torch.arange(256, dtype=torch.uint8).view(FORMATS[target, kind]).float()
    for flag in (0, 1):
        actual = evaluate_expression(
            f"float_as_bits(z ? {single} : {packed}[1])", *columns, np.full(256, flag), target=target
        )
        assert_same_floats(actual.view(np.float32), expected)
