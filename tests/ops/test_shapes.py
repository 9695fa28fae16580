"""`gemm` is correct for every M, N and K on every backend."""

import pytest
import torch
from gemm_helpers import check_gemm, embed_in_nans, make_operands, to_column_major
from hypothesis import given, settings
from hypothesis import strategies as st

import jitgemm
from jitgemm.testing import assert_close

SCALE_KINDS = {"row": ("row", "row"), "block": ("group", "block")}
parametrize_scale_formats = pytest.mark.parametrize("scale_kinds", SCALE_KINDS.values(), ids=SCALE_KINDS)


@parametrize_scale_formats
@pytest.mark.parametrize("k", [528, 1040, 3696, 7392, 10944])
def test_gemm_supports_k_not_divisible_by_tile(device, scale_kinds, k):
    check_gemm(device, 5, 24, k, *scale_kinds)


@pytest.mark.parametrize("target", ["gfx942", "gfx950", "sm90"])
@pytest.mark.parametrize("shape", [(4096, 8192, 3696), (4096, 8192, 1040), (4095, 8191, 7393), (4096, 7392, 10944)])
def test_explain_selects_large_tile_for_irregular_shapes(target, shape):
    tile_m, tile_n, _ = jitgemm.explain(*shape, target=target).tile
    assert tile_m * tile_n >= 128 * 128


@parametrize_scale_formats
def test_gemm_supports_every_loop_tail_and_k_shorter_than_pipeline(device, scale_kinds):
    for k in (16, 64, *range(128, 1153, 128)):
        check_gemm(device, 3, 16, k, *scale_kinds)


@parametrize_scale_formats
@pytest.mark.parametrize(
    "shape", [(1, 7, 130), (128, 1024, 3), (65, 1, 272), (1, 1, 1), (37, 130, 528), (131, 72, 257)]
)
def test_gemm_supports_odd_sizes(device, scale_kinds, shape):
    check_gemm(device, *shape, *scale_kinds, bias=torch.bfloat16)


@pytest.mark.parametrize("m", [1, 255, 256])
def test_gemm_supports_small_n_at_any_m(device, m):
    check_gemm(device, m, 32, 4096)


@pytest.mark.parametrize("n", [576, 2112])
@pytest.mark.parametrize("x_kind", ["group", "block"])
def test_gemm_supports_partial_scale_blocks(device, n, x_kind):
    check_gemm(device, 3, n, 144, x_kind, "block", bias=torch.float32)


@pytest.mark.parametrize("k", [100, 400])
def test_gemm_supports_block_scales_on_both_operands(device, k):
    check_gemm(device, 130, 136, k, "block", "block")


@parametrize_scale_formats
@pytest.mark.parametrize("shape", [(0, 16, 256), (4, 0, 256), (4, 16, 0), (0, 0, 0)])
@pytest.mark.parametrize("bias", [None, torch.float32])
def test_gemm_requires_no_kernel_for_empty_operands(device, jitgemm_cache, scale_kinds, shape, bias):
    with jitgemm.configure(on_miss="error"):
        check_gemm(device, *shape, *scale_kinds, bias=bias)


@pytest.mark.parametrize("scale_shape", [(96,), (96, 1), (3, 32), (3, 32, 1)])
def test_gemm_preserves_leading_dimensions(device, scale_shape):
    x, w = make_operands(device, 96, 16, 256)
    result = jitgemm.gemm(x.q.view(3, 32, 256), w.q, x.scale.view(scale_shape), w.scale)
    assert_close(result, (x.dequantized @ w.dequantized.T).view(3, 32, 16))


def test_gemm_supports_unflattenable_leading_dimensions(device):
    x, w = make_operands(device, 6, 16, 256)
    out = torch.empty(2, 3, 16, device=device).transpose(0, 1)
    jitgemm.gemm(x.q.view(2, 3, 256).transpose(0, 1), w.q, x.scale.view(2, 3).T, w.scale, out=out)
    assert_close(out, (x.dequantized @ w.dequantized.T).view(2, 3, 16).transpose(0, 1))


def test_gemm_returns_vector_for_vector_x(device):
    x, w = make_operands(device, 1, 16, 256)
    assert_close(jitgemm.gemm(x.q[0], w.q, x.scale, w.scale), (x.dequantized @ w.dequantized.T)[0])


LAYOUTS = [embed_in_nans(), embed_in_nans(16, 32), embed_in_nans(offset=1), embed_in_nans(3, 2), to_column_major]


def parametrize_random_gemms(max_m, max_n, max_k):
    return given(
        shape=st.tuples(st.integers(1, max_m), st.integers(1, max_n), st.integers(1, max_k)),
        scale_kinds=st.sampled_from(
            [("row", "row"), ("float", "row"), ("row", "tensor"), *SCALE_KINDS.values(), ("block",) * 2]
        ),
        bias=st.sampled_from([None, torch.bfloat16, torch.float32]),
        dtype=st.sampled_from([torch.bfloat16, torch.float16, torch.float32]),
        layouts=st.dictionaries(st.sampled_from(["x", "w", "out"]), st.sampled_from(LAYOUTS)),
    )


@settings(max_examples=15)
@parametrize_random_gemms(70, 150, 700)
def test_gemm_matches_reference_on_small_random_shapes(device, shape, scale_kinds, bias, dtype, layouts):
    check_gemm(device, *shape, *scale_kinds, bias, dtype, layouts)


@pytest.mark.exhaustive
@settings(max_examples=100)
@parametrize_random_gemms(600, 600, 3000)
def test_gemm_matches_reference_on_medium_random_shapes(kernel_device, shape, scale_kinds, bias, dtype, layouts):
    check_gemm(kernel_device, *shape, *scale_kinds, bias, dtype, layouts)


@pytest.mark.gpu
@settings(max_examples=200)
@parametrize_random_gemms(5000, 9000, 9000)
def test_gemm_matches_reference_on_model_sized_random_shapes(shape, scale_kinds, bias, dtype, layouts):
    check_gemm(torch.device("cuda"), *shape, *scale_kinds, bias, dtype, layouts)


@pytest.mark.gpu
@parametrize_scale_formats
@pytest.mark.parametrize("shape", [(30840, 34816, 512), (175000, 128, 12288), (70000, 32768, 256), (3, 270000, 16384)])
def test_gemm_supports_tensors_over_2_and_4_gib(scale_kinds, shape):
    (m, n, k), device = shape, torch.device("cuda")
    x, w = make_operands(device, m, n, k, *scale_kinds)
    out = jitgemm.gemm(
        x.q, w.q, x.scale, w.scale, out=torch.full((m, n), torch.nan, device=device, dtype=torch.bfloat16)
    )
    for column_start in range(0, n, 32768):
        columns = slice(column_start, column_start + 32768)
        weights = w.dequantize_rows(columns)
        for row_start in range(0, m, 4096):
            rows = slice(row_start, row_start + 4096)
            assert_close(out[rows, columns], x.dequantize_rows(rows) @ weights.T)
