"""`quantize`, compared bitwise with a reference that loops over the scale regions, and the FP8 conversions."""

import itertools
import math

import numpy as np
import pytest
import torch
from gemm_helpers import embed_in_nans, to_column_major

import jitgemm
from jitgemm.testing import assert_close

FN, FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz
parametrize_scale_kinds = pytest.mark.parametrize("per", ["tensor", "row", "group", "block"])


def quantize_reference(x, per, dtype, scale=None, scale_ub=math.inf):
    x, fp8_limit = x.cpu().float(), torch.tensor(448.0 if dtype == FN else 224.0)
    row_count, k = x.shape
    region_height, region_width = {"tensor": (row_count, k), "row": (1, k), "group": (1, 128), "block": (128, 128)}[per]
    q, scales = (
        torch.empty(row_count, k),
        torch.empty(math.ceil(row_count / region_height), math.ceil(k / region_width)),
    )
    for i, j in itertools.product(*map(range, scales.shape)):
        region = slice(i * region_height, (i + 1) * region_height), slice(j * region_width, (j + 1) * region_width)
        amax = x[region].abs().masked_fill(x[region].isnan(), 0).max()
        dynamic_scale = amax.clamp(max=scale_ub).clamp(min=1 / 512) / fp8_limit
        scales[i, j] = dynamic_scale if scale is None else torch.as_tensor(scale).cpu().float().expand_as(scales)[i, j]
        q[region] = (x[region] / scales[i, j]).clamp(-fp8_limit, fp8_limit)
    return q.to(dtype), scales


def get_canonical_bits(q):
    """Return the bytes of `q` with one encoding for NaN, because the sign of NaN is unspecified."""
    return q.view(torch.uint8).cpu().masked_fill(q.cpu().float().isnan(), 0x7F if q.dtype == FN else 0x80)


def check_quantize(x, per, dtype=None, **options):
    q, scale = jitgemm.quantize(x, per, dtype=dtype, **options)
    reference_options = {name: float(value) if name == "scale_ub" else value for name, value in options.items()}
    expected_q, expected_scale = quantize_reference(x, per, dtype or jitgemm.fp8_dtype(x.device), **reference_options)
    assert (q.dtype, scale.dtype, q.device) == (expected_q.dtype, torch.float32, x.device)
    assert torch.equal(scale.cpu(), expected_scale.reshape(()) if per == "tensor" else expected_scale)
    assert torch.equal(get_canonical_bits(q), get_canonical_bits(expected_q))


def make_wide_range_tensor(shape, device, dtype=torch.bfloat16):
    generator = torch.Generator().manual_seed(0)
    return (torch.randn(shape, generator=generator) * (2 * torch.randn(shape, generator=generator)).exp()).to(
        device, dtype
    )


@parametrize_scale_kinds
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_quantize_computes_dynamic_scales(device, per, dtype):
    for shape in [(1, 1), (3, 130), (130, 264)]:
        check_quantize(make_wide_range_tensor(shape, device, dtype), per)


@pytest.mark.parametrize("per", ["tensor", "row"])
@pytest.mark.parametrize("k", [4096, 8200, 18432])
def test_quantize_supports_large_k(device, per, k):
    check_quantize(make_wide_range_tensor((3, k), device), per)


@parametrize_scale_kinds
def test_quantize_accepts_float_and_tensor_scale_and_scale_ub(device, per):
    x = make_wide_range_tensor((5, 256), device)
    dynamic_scale = jitgemm.quantize(x, per)[1]
    for scale in (0.037, torch.tensor([0.25], device=device).bfloat16(), dynamic_scale * 0.7, 1e-30, 1e30):
        check_quantize(x, per, scale=scale)
    for scale_ub in (3.3, torch.tensor([1.5], device=device), 1e-9):
        check_quantize(x, per, scale_ub=scale_ub)


@pytest.mark.parametrize("per", ["row", "group", "block"])
def test_quantize_accepts_static_scales_with_any_strides(device, per):
    x = make_wide_range_tensor((130, 256), device)
    for apply_layout in (to_column_major, embed_in_nans(1, 2, step=2)):
        check_quantize(x, per, scale=apply_layout(jitgemm.quantize(x, per)[1] * 0.7))


@parametrize_scale_kinds
def test_quantize_supports_strided_and_misaligned_inputs(device, per):
    for apply_layout in (
        embed_in_nans(8, 8),
        embed_in_nans(0, 3),
        embed_in_nans(offset=1),
        embed_in_nans(step=2),
        to_column_major,
    ):
        check_quantize(apply_layout(make_wide_range_tensor((5, 136), device)), per)


@parametrize_scale_kinds
@pytest.mark.parametrize("dtype", [FN, FNUZ], ids=str)
def test_quantize_handles_zeros_outliers_and_nan_in_both_formats(device, per, dtype):
    x = make_wide_range_tensor((6, 256), device, torch.float32)
    x[0], x[1, 3], x[2, 5], x[3, :3] = 0, torch.nan, 3e38, torch.tensor([-0.0, 1e-40, -1e-9])
    check_quantize(x, per, dtype)
    x[4, 200] = -torch.inf
    for options in ({}, {"scale_ub": 10.0}, {"scale": 0.01}):
        check_quantize(x, per, dtype, **options)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("per", ["row", "group"])
def test_quantize_ignores_quiet_and_signaling_nans_in_amax(device, per, dtype):
    all_values = torch.arange(2**16, dtype=torch.int32).to(torch.int16).view(dtype)
    shuffled_values = all_values[torch.randperm(2**16, generator=torch.Generator().manual_seed(0))]
    check_quantize(shuffled_values.view(-1, 256).to(device), per)


def test_quantize_preserves_zeros_clamps_outliers_and_isolates_nan(device):
    x = torch.tensor([[0.0, 0.0], [1e6, -1.0], [torch.nan, 2.0]], device=device)
    dequantized = jitgemm.dequantize(*jitgemm.quantize(x, scale_ub=4.0)).cpu()
    torch.testing.assert_close(dequantized, torch.tensor([[0, 0], [4, -1], [torch.nan, 2]]), equal_nan=True)


@pytest.mark.parametrize("scale", [1.0, 0.1, 1 / 3, 1.9999999])
def test_quantize_rounds_every_bf16_value_correctly(device, scale):
    all_bf16_values = torch.arange(2**16, dtype=torch.int32).to(torch.int16).view(torch.bfloat16)
    check_quantize(all_bf16_values.view(8, -1).to(device), "row", scale=scale)


def test_quantize_rounds_quotients_at_and_near_ties(device):
    values = torch.arange(127, dtype=torch.uint8).view(FN).float() / 2
    scales = torch.rand(32, 1, generator=torch.Generator().manual_seed(0)) + 0.5
    ties = torch.cat([values[:2], (values[1:] + values[:-1]) / 2]) * scales
    x = torch.cat([ties.nextafter(torch.tensor(0.0)), ties, ties.nextafter(torch.tensor(1e9))], dim=1)
    check_quantize(x.to(device), "row", scale=scales.to(device))


@parametrize_scale_kinds
def test_quantize_preserves_leading_dimensions_for_dequantize_and_gemm(device, per):
    x = make_wide_range_tensor((2, 3, 130), device, torch.float32)
    q, scale = jitgemm.quantize(x, per)
    assert scale.shape == {"tensor": (), "row": (2, 3, 1), "group": (2, 3, 2), "block": (2, 1, 2)}[per]
    dequantized = jitgemm.dequantize(q, scale, torch.float64)
    assert (dequantized - x).norm() < 0.05 * x.norm()
    w, w_scale = jitgemm.quantize(
        make_wide_range_tensor((16, 130), device), "block" if per in ("group", "block") else "row"
    )
    assert_close(jitgemm.gemm(q, w, scale, w_scale), dequantized @ jitgemm.dequantize(w, w_scale, torch.float64).T)


def test_quantize_computes_block_scales_per_matrix(device):
    batch = make_wide_range_tensor((2, 130, 128), device)
    q, scale = jitgemm.quantize(batch, "block")
    for matrix, matrix_q, matrix_scale in zip(batch, q, scale, strict=True):
        expected_q, expected_scale = quantize_reference(matrix, "block", q.dtype)
        assert torch.equal(get_canonical_bits(matrix_q), get_canonical_bits(expected_q)) and torch.equal(
            matrix_scale.cpu(), expected_scale
        )


@parametrize_scale_kinds
@pytest.mark.parametrize("shape", [(0, 256), (4, 0), (0, 4, 256)])
def test_quantize_requires_no_kernel_for_empty_input(device, jitgemm_cache, per, shape):
    with jitgemm.configure(on_miss="error"):
        _, dynamic_scale = jitgemm.quantize(torch.empty(shape, device=device), per)
        q, scale = jitgemm.quantize(torch.empty(shape, device=device), per, scale=dynamic_scale)
    assert jitgemm.dequantize(q, scale).shape == shape


@pytest.mark.gpu
@parametrize_scale_kinds
def test_quantize_supports_inputs_over_4_gib(per):
    repeated_rows = make_wide_range_tensor((256, 8192), "cuda")
    q, scale = jitgemm.quantize(repeated_rows.repeat(2100, 1), per)
    expected_q, expected_scale = jitgemm.quantize(repeated_rows, per)
    check_quantize(repeated_rows[:, :1024], per)
    assert (q.view(torch.uint8).view(2100, -1) == expected_q.view(torch.uint8).view(-1)).all()
    assert (scale.view(-1, expected_scale.numel()) == expected_scale.view(-1)).all()


def test_convert_fp8_to_fnuz_is_exact(device):
    q = torch.arange(256, dtype=torch.uint8, device=device).view(FN)
    converted, scale = jitgemm.convert_fp8(q, torch.tensor(0.5, device=device).bfloat16(), FNUZ)
    assert (converted.dtype, scale.dtype, scale.item()) == (FNUZ, torch.float32, 1.0)
    torch.testing.assert_close(converted.float(), q.float() * 0.5, rtol=0, atol=0, equal_nan=True)


def test_convert_fp8_from_fnuz_rounds_only_subnormals(device):
    q = torch.arange(256, dtype=torch.uint8, device=device).view(FNUZ)
    converted, scale = jitgemm.convert_fp8(q, 0.5, FN)
    original_values, converted_values = q.float(), converted.float()
    assert (converted.dtype, scale.item()) == (FN, 0.5)
    assert torch.equal(original_values.isnan(), converted_values.isnan())
    assert torch.equal(
        converted_values[original_values.abs() >= 2**-6], original_values[original_values.abs() >= 2**-6]
    )
    assert (converted_values - original_values).nan_to_num().abs().max() == 2**-10


def test_convert_scale_preserves_clipping_threshold():
    x = torch.tensor([[100.0, 224.0, 1000.0]])
    scale = jitgemm.convert_scale(0.5, FN, FNUZ)
    assert jitgemm.dequantize(*jitgemm.quantize(x, scale=scale, dtype=FNUZ)).tolist() == [[96, 224, 224]]
    assert jitgemm.dequantize(*jitgemm.quantize(x, scale=0.5, dtype=FN)).tolist() == [[96, 224, 224]]
    assert jitgemm.convert_scale(torch.tensor(scale), FNUZ, FN) == 0.5


def test_scale_arguments_accept_numpy_scalars(device):
    x = make_wide_range_tensor((5, 256), device)
    check_quantize(x, "row", scale=np.float32(0.037))
    check_quantize(x, "row", scale_ub=np.int64(2))
    assert jitgemm.convert_scale(np.float32(0.5), FN, FNUZ) == 1
    assert jitgemm.convert_fp8(x.to(FN), np.float32(0.5), FNUZ)[1] == 1


def test_quantize_ignores_scale_ub_above_fp32_range(device):
    x = make_wide_range_tensor((5, 256), device)
    assert torch.equal(jitgemm.quantize(x, scale_ub=1e300)[1], jitgemm.quantize(x)[1])


def test_fbgemm_quantizer_saturates_fnuz_at_240(device):
    x = torch.tensor([[240.0, -240, 233, -233, 232, -232, 1, 0]], device=device)
    q, scale = jitgemm.fbgemm.quantize_fp8_per_row(x, output_dtype=FNUZ)
    assert (scale.item(), q.float().tolist()) == (1, [[240, -240, 240, -240, 224, -224, 1, 0]])


@pytest.mark.parametrize("scale_shape", [(3,), (3, 1), (3, 1, 1)])
def test_dequantize_supports_one_scale_per_matrix(scale_shape):
    scale = torch.tensor([1.0, 2.0, 3.0])
    dequantized = jitgemm.dequantize(torch.ones(3, 4, 8).to(FN), scale.view(scale_shape))
    assert torch.equal(dequantized, scale.view(3, 1, 1).expand(3, 4, 8))
