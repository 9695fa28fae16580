"""Narrow scales and integer `scale_ub` tensors produce results bitwise equal to those of their fp32 values."""

import pytest
import torch
from gemm_helpers import embed_in_nans, make_operands, to_column_major
from moe_helpers import make_layer, run_layer

import jitgemm
from jitgemm import fbgemm
from jitgemm.testing import reference_gemm

E8M0, FN, FNUZ = torch.float8_e8m0fnu, torch.float8_e4m3fn, torch.float8_e4m3fnuz
parametrize_narrow_dtypes = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, E8M0], ids=str)


def make_calls(device, scale_dtype):
    generator = torch.Generator().manual_seed(0)
    float_x, float_w = (torch.randn(row_count, 256, generator=generator).to(device) for row_count in (4, 16))
    x, w = (tensor.to(jitgemm.fp8_dtype(device)) for tensor in (float_x, float_w))
    per_tensor, x_row, w_row, x_group, x_block, w_block = (
        torch.randint(-4, 4, shape, generator=generator).float().exp2().to(device).to(scale_dtype)
        for shape in [(), (4, 1), (16, 1), (4, 2), (1, 2), (1, 2)]
    )
    group_sizes = torch.tensor([4], device=device)
    return {
        "gemm": lambda: jitgemm.gemm(x, w, x_group, w_block),
        "gemm_per_tensor": lambda: jitgemm.gemm(x, w, per_tensor, w_row),
        "batched_gemm": lambda: jitgemm.batched_gemm(x[None], w[None], x_row[None], w_row[None]),
        "grouped_gemm": lambda: jitgemm.grouped_gemm(x, w[None], x_row, w_row[None], group_sizes),
        "linear": lambda: jitgemm.linear(float_x, w, w_block, x_scale=x_group),
        "quantize": lambda: jitgemm.dequantize(*jitgemm.quantize(float_x, scale=x_row)),
        "quantize_scale_ub": lambda: jitgemm.quantize(float_x, scale_ub=per_tensor)[1],
        "dequantize": lambda: jitgemm.dequantize(w, w_block),
        "convert_fp8": lambda: jitgemm.convert_fp8(float_w.to(FN), w_block, FNUZ)[1],
        "convert_scale": lambda: jitgemm.convert_scale(per_tensor, FN, FNUZ),
        "reference_gemm": lambda: reference_gemm(x, w, x_block, w_block),
        "scaled_mm": lambda: jitgemm.scaled_mm(x, w.t(), x_row, w_row.t(), out_dtype=torch.bfloat16),
        "f8f8bf16": lambda: fbgemm.f8f8bf16(x, w, per_tensor),
        "rowwise": lambda: fbgemm.f8f8bf16_rowwise(x, w, x_row, w_row),
        "blockwise": lambda: fbgemm.f8f8bf16_blockwise(x, w, x_block, w_block),
        "groupwise": lambda: fbgemm.f8f8bf16_groupwise(x, w, x_group.t(), w_block.t()),
        "rowwise_batched": lambda: fbgemm.f8f8bf16_rowwise_batched(x[None], w[None], x_row, w_row),
        "grouped_stacked": lambda: fbgemm.f8f8bf16_rowwise_grouped_stacked(x, w[None], x_row, w_row, group_sizes),
        "groupwise_grouped": lambda: fbgemm.f8f8bf16_groupwise_grouped(
            x, w[None], x_group, w_block.t()[None], group_sizes
        ),
        "fixed_scale": lambda: fbgemm.quantize_fp8_per_tensor_fixed_scale(float_x, per_tensor).float(),
    }


@parametrize_narrow_dtypes
def test_operations_accept_narrow_scales(device, dtype):
    fp32_calls = make_calls(device, torch.float32)
    for name, call in make_calls(device, dtype).items():
        expected = fp32_calls[name]()
        for _ in ("cold", "warm"):
            torch.testing.assert_close(call(), expected, rtol=0, atol=0, msg=name)


@parametrize_narrow_dtypes
@pytest.mark.parametrize(
    ("x_kind", "w_kind"), [("row", "row"), ("tensor", "row"), ("group", "block"), ("block", "block")]
)
@pytest.mark.parametrize("m", [3, 133])
def test_gemm_reads_narrow_scales_at_any_layout(device, dtype, x_kind, w_kind, m):
    x, w = make_operands(device, m, 140, 1168, x_kind, w_kind)
    x_scale, w_scale = (4 * x.scale).to(dtype), (4 * w.scale).to(dtype)
    expected = jitgemm.gemm(x.q, w.q, x_scale.float(), w_scale.float())
    for apply_layout in (torch.clone, to_column_major, embed_in_nans(after=1, offset=1, step=3)):
        assert torch.equal(jitgemm.gemm(x.q, w.q, apply_layout(x_scale), apply_layout(w_scale)), expected)


@pytest.mark.parametrize(("x_kind", "w_kind"), [("row", "row"), ("group", "block")])
def test_gemm_decodes_every_e8m0_code(device, x_kind, w_kind):
    x, w = make_operands(device, 256, 16, 256, x_kind, w_kind)
    x_scale = torch.arange(256, device=device).byte()[:, None].expand_as(x.scale).contiguous().view(E8M0)
    w_scale = torch.full_like(w.scale, 2.0**-7)
    actual, expected = (
        jitgemm.gemm(x.q, w.q, scale, w_scale, out_dtype=torch.float32) for scale in (x_scale, x_scale.float())
    )
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    assert actual[0].any() and actual[255].isnan().all()


@parametrize_narrow_dtypes
@pytest.mark.parametrize("scales", ["row", "block"])
def test_fused_moe_reads_narrow_scales(device, dtype, scales):
    layer = make_layer(device, 5, 4, 2, 384, 256, scales)
    narrow = {name: getattr(layer, name).to(dtype) for name in ("gate_up_scale", "down_scale")}
    expected = run_layer(layer._replace(**{name: scale.float() for name, scale in narrow.items()}))
    assert torch.equal(run_layer(layer._replace(**narrow)), expected)


@pytest.mark.parametrize("name", ["gemm", "batched_gemm", "grouped_gemm", "linear", "quantize", "groupwise_grouped"])
def test_custom_ops_accept_e8m0_scales(name):
    device = torch.device("cpu")
    torch.compiler.reset()
    compiled_call = torch.compile(make_calls(device, E8M0)[name], backend="aot_eager", fullgraph=True)
    assert torch.equal(compiled_call(), make_calls(device, torch.float32)[name]())


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize(
    "name", ["quantize_fp8_per_tensor", "quantize_fp8_per_row", "quantize_fp8_per_col", "get_fp8_per_tensor_scale"]
)
def test_fbgemm_quantizers_accept_integer_scale_ub(device, name, dtype):
    x = torch.tensor([[2.0, 3000.0], [-5000.0, 7.0]], device=device)
    unbounded, expected, actual = (
        getattr(fbgemm, name)(x, None, scale_ub)[-1]
        for scale_ub in (None, torch.tensor([1200.0], device=device), torch.tensor([1200], dtype=dtype, device=device))
    )
    assert torch.equal(actual, expected)
    assert not torch.equal(actual, unbounded)
