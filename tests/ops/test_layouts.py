"""Results are correct for every scale kind, dtype, stride and alignment."""

import itertools

import pytest
import torch
from gemm_helpers import check_gemm, embed_in_nans, make_operands, to_column_major

import jitgemm
from jitgemm import fbgemm
from jitgemm.runtime import plan_loading
from jitgemm.testing import assert_close, reference_gemm

FLOAT_DTYPES = [torch.bfloat16, torch.float16, torch.float32]
parametrize_scale_formats = pytest.mark.parametrize(
    "scale_kinds", [("row", "row"), ("group", "block")], ids=["row", "block"]
)


def test_gemm_supports_any_pair_of_float_tensor_and_row_scales(device):
    for scale_kinds in itertools.product(["float", "tensor", "row"], repeat=2):
        check_gemm(device, 5, 24, 256, *scale_kinds)


@parametrize_scale_formats
def test_gemm_supports_any_bias_and_output_dtype(device, scale_kinds):
    for bias, dtype in itertools.product([None, *FLOAT_DTYPES], FLOAT_DTYPES):
        check_gemm(device, 5, 24, 256, *scale_kinds, bias, dtype)


def test_gemm_defaults_to_bf16_output(device):
    x, w = make_operands(device, 2, 16, 64)
    assert jitgemm.gemm(x.q, w.q).dtype == torch.bfloat16
    assert_close(jitgemm.gemm(x.q, w.q, out_dtype=torch.float16), x.q.double() @ w.q.double().T)
    assert jitgemm.gemm(x.q, w.q, out_dtype=torch.float32).dtype == torch.float32


@parametrize_scale_formats
@pytest.mark.parametrize("name", ["x", "w", "out", "x_scale", "w_scale"])
def test_gemm_supports_any_strides_and_alignment(device, scale_kinds, name):
    layouts = [
        embed_in_nans(16, 240),
        embed_in_nans(offset=1),
        embed_in_nans(1, 2),
        embed_in_nans(step=2),
        to_column_major,
    ]
    for apply_layout in layouts:
        check_gemm(device, 5, 136, 272, *scale_kinds, layouts={name: apply_layout})


@pytest.mark.parametrize("k", [130, 132, 144])
def test_gemm_ignores_row_padding_after_k(device, k):
    check_gemm(device, 5, 24, k, layouts={"x": embed_in_nans(0, 256 - k), "w": embed_in_nans(16, 240 - k)})


def test_gemm_supports_strided_bias(device):
    check_gemm(device, 5, 24, 256, bias=torch.bfloat16, layouts={"bias": embed_in_nans(offset=1, step=3)})


def test_gemm_preserves_padding_of_strided_out(device):
    x, w = make_operands(device, 5, 24, 256)
    padded_output = torch.full((5, 40), 7.0, dtype=torch.bfloat16, device=device)
    jitgemm.gemm(x.q, w.q, x.scale, w.scale, out=padded_output[:, 8:32])
    assert_close(padded_output[:, 8:32], x.dequantized @ w.dequantized.T)
    assert (padded_output[:, :8] == 7).all() and (padded_output[:, 32:] == 7).all()


def test_gemm_supports_broadcast_rows_and_scales(device):
    x, w = make_operands(device, 1, 24, 256)
    result = jitgemm.gemm(x.q.expand(5, 256), w.q, x.scale.expand(5, 1), w.scale)
    assert_close(result, (x.dequantized @ w.dequantized.T).expand(5, 24))


@parametrize_scale_formats
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_gemm_supports_half_precision_scales(device, scale_kinds, dtype):
    x, w = make_operands(device, 5, 24, 256, *scale_kinds)
    half_precision_scales = x.scale.to(dtype), w.scale.to(dtype)
    assert torch.equal(
        jitgemm.gemm(x.q, w.q, *half_precision_scales),
        jitgemm.gemm(x.q, w.q, *(scale.float() for scale in half_precision_scales)),
    )


@parametrize_scale_formats
@pytest.mark.parametrize("nan_attribute", ["q", "scale"])
def test_gemm_confines_nan_to_its_row(device, scale_kinds, nan_attribute):
    x, w = make_operands(device, 5, 24, 384, *scale_kinds)
    getattr(x, nan_attribute)[2, :1] = torch.tensor(torch.nan).to(getattr(x, nan_attribute).dtype)
    result = jitgemm.gemm(x.q, w.q, x.scale, w.scale)
    assert result[2].isnan().all()
    assert_close(result, x.dequantized @ w.dequantized.T)


def test_warm_gemm_uses_new_values_strides_and_alignment(device):
    x, w = make_operands(device, 5, 24, 256, "float", "row")
    for scale, apply_layout in [
        (1, embed_in_nans()),
        (2, embed_in_nans()),
        (3, embed_in_nans(offset=1)),
        (4.5, to_column_major),
    ]:
        result = jitgemm.gemm(apply_layout(x.q), w.q, float(scale), w.scale)
        assert_close(result, scale * x.q.double() @ w.dequantized.T)


@parametrize_scale_formats
def test_warm_gemm_accepts_scales_and_bias_at_any_alignment(device, scale_kinds):
    x, w = make_operands(device, 5, 24, 512, *scale_kinds)
    bias = torch.arange(24.0, device=device)
    for offset in (0, 1, 2):
        x_scale, w_scale, offset_bias = (
            tensor.new_empty(offset + tensor.numel())[offset:].view_as(tensor).copy_(tensor)
            for tensor in (x.scale, w.scale, bias)
        )
        assert_close(jitgemm.gemm(x.q, w.q, x_scale, w_scale, bias=offset_bias), x.dequantized @ w.dequantized.T + bias)


def test_gemm_accumulates_accurately_over_large_k(device):
    generator = torch.Generator(device).manual_seed(0)
    x, w = (torch.rand(16, 16384, generator=generator, device=device).to(jitgemm.fp8_dtype(device)) for _ in "xw")
    assert_close(jitgemm.gemm(x, w, out_dtype=torch.float32), x.double() @ w.double().T)


def test_gemm_is_deterministic_for_small_m(kernel_device):
    shape, repeat_count = ((4, 7168, 4096), 100) if kernel_device.type == "cuda" else ((4, 32, 4096), 3)
    x, w = make_operands(kernel_device, *shape)
    first_result, *repeated_results = (jitgemm.gemm(x.q, w.q, x.scale, w.scale) for _ in range(repeat_count))
    assert_close(first_result, x.dequantized @ w.dequantized.T)
    assert all(torch.equal(first_result, result) for result in repeated_results)


def test_gemm_reads_scale_copies_before_allocator_reuses_them(kernel_device):
    shape, repeat_count = ((512, 4096, 4096), 50) if kernel_device.type == "cuda" else ((5, 24, 256), 3)
    x, w = make_operands(kernel_device, *shape, "group", "block")
    half_precision_scales = x.scale.bfloat16(), w.scale.bfloat16()
    expected, results = jitgemm.gemm(x.q, w.q, *(scale.float() for scale in half_precision_scales)), []
    for _ in range(repeat_count):
        results.append(jitgemm.gemm(x.q, w.q, *half_precision_scales))
        # Reuse and overwrite the memory of the freed fp32 scale copies.
        torch.full_like(x.scale, torch.nan), torch.full_like(w.scale, torch.nan)
    assert all(torch.equal(result, expected) for result in results)


def test_warm_calls_handle_changed_optional_arguments_and_types(device):
    x, w = make_operands(device, 5, 24, 256, "tensor", "row")
    bias, float_x = torch.arange(24.0, device=device), x.dequantized.float()
    for scale, optional_bias, offset in 2 * list(
        itertools.product([x.scale, x.scale.item()], [None, bias], [None, 0, 1])
    ):
        out = None if offset is None else embed_in_nans(offset=offset)(torch.empty(5, 24, device=device).bfloat16())
        result = jitgemm.gemm(x.q, w.q, scale, w.scale, bias=optional_bias, out=out)
        assert_close(result, x.dequantized @ w.dequantized.T + (0 if optional_bias is None else optional_bias))
        assert out is None or result is out
    for optional_bias in (None, bias, None):
        result = jitgemm.linear(float_x, w.q, w.scale, bias=optional_bias, x_scale=x.scale)
        assert_close(result, x.dequantized @ w.dequantized.T + (0 if optional_bias is None else optional_bias))


def test_gemm_accepts_out_adjacent_to_or_interleaved_with_input(device):
    x, w = make_operands(device, 5, 24, 256)
    buffer = torch.ones(6, 48, device=device)
    for bias, out in ((buffer.view(12, 24)[5], buffer.view(12, 24)[:5]), (buffer[4, :24], buffer[:5, 24:])):
        expected = x.dequantized @ w.dequantized.T + bias
        assert_close(jitgemm.gemm(x.q, w.q, x.scale, w.scale, bias=bias, out=out), expected)


@pytest.mark.parametrize("k", [256, 130])
@pytest.mark.parametrize("name", ["gemm", "linear"])
def test_autograd_detects_write_to_out(device, name, k):
    x, w = make_operands(device, 5, 24, k)
    arguments = (x.q, w.q, x.scale, w.scale) if name == "gemm" else (x.dequantized.float(), w.q, w.scale)
    out = getattr(jitgemm, name)(*arguments, out=torch.empty(5, 24, device=device))
    loss = (torch.ones(24, device=device, requires_grad=True) * out).sum()
    getattr(jitgemm, name)(*arguments, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with torch.inference_mode():  # inference tensors have no version counter
        assert torch.equal(getattr(jitgemm, name)(*arguments, out=torch.empty_like(out)), out)


@pytest.mark.parametrize("name", ["gemm", "quantize"])
def test_alignment_change_creates_new_plan(kernel_device, name):
    x, w = make_operands(kernel_device, 5, 24, 256)
    input_tensor, other_arguments = (x.q, (w.q,)) if name == "gemm" else (x.dequantized.bfloat16(), ())
    for offset, expected_plan_count in ((0, 1), (16, 0), (1, 1), (17, 0)):
        initial_plan_count = jitgemm.stats().plans
        getattr(jitgemm, name)(embed_in_nans(offset=offset)(input_tensor), *other_arguments)
        assert jitgemm.stats().plans - initial_plan_count == expected_plan_count


def test_gemm_warns_once_about_avoidable_weight_copy(kernel_device, caplog):
    plan_loading._warn_avoidable_copy.cache_clear()
    check_gemm(kernel_device, 5, 24, 130)
    for m in (5, 6):
        check_gemm(kernel_device, m, 24, 256, layouts={"w": to_column_major})
    assert caplog.text.count("copied at every call") == caplog.text.count("24×256 is copied") == 1


@pytest.mark.parametrize(("batch_size", "row_count", "k"), [(1, 2, 256), (2, 100, 64)])
def test_ambiguous_scale_shape_raises_unless_x_is_flattened(device, batch_size, row_count, k):
    x, w = make_operands(device, batch_size * row_count, 24, k, "block", "block")
    q, expected = x.q.view(batch_size, row_count, k), (x.dequantized @ w.dequantized.T).view(batch_size, row_count, 24)
    assert_close(jitgemm.gemm(x.q, w.q, x.scale, w.scale).view_as(expected), expected)
    assert_close(fbgemm.f8f8bf16_blockwise(q, w.q, x.scale, w.scale), expected)
    for gemm_function in (jitgemm.gemm, reference_gemm):
        for w_scale in (w.scale, 1.0):
            with pytest.raises(ValueError, match=r"x_scale .* is ambiguous between per-(row|matrix) scales"):
                gemm_function(q, w.q, x.scale, w_scale)
    with pytest.raises(ValueError, match=r"is ambiguous between per-(row|matrix) scales"):
        jitgemm.dequantize(q, x.scale)
    assert torch.equal(jitgemm.dequantize(q, x.scale[..., None]), q.float() * x.scale[..., None])
