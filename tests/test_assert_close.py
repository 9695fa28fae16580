import pytest
import torch

from jitgemm.testing import assert_close

DTYPES = [torch.bfloat16, torch.float16, torch.float32]


def make_random_rows(*shape, seed=0):
    """Random rows whose magnitudes span a factor of 100, and each row's magnitude."""
    generator = torch.Generator().manual_seed(seed)
    magnitudes = 10 ** (2 * torch.rand(*shape[:-1], 1, generator=generator, dtype=torch.float64) - 1)
    return magnitudes * torch.randn(*shape, generator=generator, dtype=torch.float64), magnitudes


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("width", [1, 2, 7, 16, 130])
def test_assert_close_accepts_rounding_error_at_any_row_width(dtype, width):
    expected, magnitudes = make_random_rows(5000, width)
    noise = 1e-4 * magnitudes * torch.randn(5000, width, generator=torch.Generator().manual_seed(1))
    assert_close((expected + noise).to(dtype), expected)
    assert_close((expected * 0.9994).to(dtype), expected)


@pytest.mark.parametrize(("dtype", "error"), [(torch.bfloat16, 0.005), (torch.float16, 0.002), (torch.float32, 0.0011)])
def test_assert_close_reports_small_row_above_tolerance(dtype, error):
    expected, _ = make_random_rows(300, 256)
    expected[123] *= 1e-2
    actual = expected.clone()
    actual[123] *= 1 + error
    with pytest.raises(AssertionError, match=r"1 of 300 rows exceed the tolerance .* in row 123;"):
        assert_close(actual.to(dtype), expected)
    assert_close(actual.to(dtype), expected, tolerance=0.01)


def test_assert_close_rejects_bf16_truncation():
    expected, _ = make_random_rows(16, 512)
    truncated = (expected.float().view(torch.int32) & -65536).view(torch.float32).bfloat16()
    with pytest.raises(AssertionError, match="rows exceed the tolerance"):
        assert_close(truncated, expected)


@pytest.mark.parametrize("width", [1, 7])
def test_assert_close_rejects_incorrect_narrow_row(width):
    expected, _ = make_random_rows(65, width)
    actual = expected.bfloat16()
    actual[expected.norm(dim=1).median(dim=0).indices] *= 1.05
    with pytest.raises(AssertionError, match="1 of 65"):
        assert_close(actual, expected)


def test_assert_close_reports_batched_row_index():
    expected, _ = make_random_rows(3, 32, 64)
    actual = expected.float()
    actual[2, 5, 9] = 1e3
    with pytest.raises(AssertionError, match=r"row \[2, 5\].*column 9: 1000"):
        assert_close(actual, expected)


@pytest.mark.parametrize(
    ("actual_value", "expected_value"),
    [("nan", "1"), ("1", "nan"), ("inf", "1"), ("1", "inf"), ("-inf", "inf"), ("nan", "inf")],
)
def test_assert_close_requires_matching_nan_and_infinity(actual_value, expected_value):
    expected, _ = make_random_rows(4, 32)
    expected[1, 3] = float(expected_value)
    actual = expected.bfloat16()
    assert_close(actual, expected)
    actual[1, 3] = float(actual_value)
    with pytest.raises(AssertionError, match="row 1, column 3"):
        assert_close(actual, expected)


def test_assert_close_accepts_output_overflow_and_underflow():
    expected = torch.tensor([[-1e5] * 16, [3e-8] * 16, [1e-12] * 16], dtype=torch.float64)
    assert_close(expected.half(), expected)


def test_assert_close_requires_exact_zero_row():
    expected, _ = make_random_rows(4, 32)
    expected[2] = 0
    actual = expected.bfloat16()
    assert_close(actual, expected)
    actual[2, 0] = 1e-6
    with pytest.raises(AssertionError, match="row 2"):
        assert_close(actual, expected)


def test_assert_close_rejects_empty_or_broadcastable_shape_mismatch():
    assert_close(torch.empty(0, 8), torch.empty(0, 8))
    for actual, expected in [(torch.ones(1, 8), torch.ones(4, 8)), (torch.empty(0, 8), torch.empty(0, 7))]:
        with pytest.raises(AssertionError, match="the shape is"):
            assert_close(actual, expected)


def test_assert_close_rejects_nan_tolerance():
    with pytest.raises(ValueError, match="tolerance is nan"):
        assert_close(torch.ones(4), torch.zeros(4), tolerance=float("nan"))
