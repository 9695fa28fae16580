"""`linear` is equivalent to `quantize` followed by `gemm`."""

import pytest
import torch
from gemm_helpers import Operand, embed_in_nans, make_guarded_output

import jitgemm
from jitgemm.testing import assert_close


def compute_reference(x, w, scale_kind, bias=0, **options):
    q, scale = jitgemm.quantize(x, "group" if scale_kind == "block" else "row", **options)
    return jitgemm.dequantize(q, scale, torch.float64) @ w.dequantized.T + bias


def make_activations(shape, device, dtype=torch.bfloat16):
    return torch.randn(shape, generator=torch.Generator().manual_seed(3)).to(device, dtype)


@pytest.mark.parametrize("scale_kind", ["float", "tensor", "row", "block"])
@pytest.mark.parametrize(("k", "dtype"), [(256, torch.bfloat16), (130, torch.float16), (4096, torch.float32)])
def test_linear_quantizes_x_to_match_weight_scale_kind(device, scale_kind, k, dtype):
    x, w = make_activations((2, 3, k), device, dtype), Operand((24, k), scale_kind, device, seed=2)
    bias = make_activations(24, device, dtype)
    result = jitgemm.linear(x, w.q, w.scale, bias=bias)
    assert result.dtype == dtype
    assert_close(result, compute_reference(x, w, scale_kind, bias.double()))


@pytest.mark.parametrize("scale_kind", ["row", "block"])
def test_linear_applies_static_scale_and_scale_ub(device, scale_kind):
    x, w = make_activations((5, 256), device), Operand((24, 256), scale_kind, device, seed=2)
    for scale in (0.001, 0.002, torch.tensor(0.003, device=device)):
        assert_close(jitgemm.linear(x, w.q, w.scale, x_scale=scale), compute_reference(x, w, scale_kind, scale=scale))
    for scale_ub in (0.5, torch.tensor([0.75], device=device).half()):
        assert_close(
            jitgemm.linear(x, w.q, w.scale, scale_ub=scale_ub), compute_reference(x, w, scale_kind, scale_ub=scale_ub)
        )


def test_linear_supports_strided_x_with_out(device):
    x, w = embed_in_nans(8, 8)(make_activations((5, 256), device)), Operand((24, 256), "row", device, seed=2)
    out, assert_guards_intact = make_guarded_output((5, 24), device)
    assert jitgemm.linear(x, w.q, w.scale, out=out) is out
    assert_close(out, compute_reference(x, w, "row"))
    assert_guards_intact()


@pytest.mark.parametrize("scale_kind", ["row", "block"])
def test_linear_supports_half_precision_weight_scales(device, scale_kind):
    x, w = make_activations((5, 256), device), Operand((24, 256), scale_kind, device, seed=2)
    bf16_scale = w.scale.bfloat16()
    assert torch.equal(jitgemm.linear(x, w.q, bf16_scale), jitgemm.linear(x, w.q, bf16_scale.float()))


def test_linear_supports_unflattenable_out_and_out_aliasing_x(device):
    x, w = make_activations((2, 3, 32), device), Operand((32, 32), "row", device, seed=2)
    expected = compute_reference(x, w, "row")
    for out in (x.new_empty(3, 2, 32).transpose(0, 1), x):
        assert jitgemm.linear(x, w.q, w.scale, out=out) is out
        assert_close(out, expected)


def test_linear_returns_empty_result_for_empty_x(device):
    w = Operand((24, 256), "block", device, seed=2)
    assert jitgemm.linear(make_activations((3, 0, 256), device), w.q, w.scale).shape == (3, 0, 24)


@pytest.mark.gpu
@pytest.mark.parametrize("scale_kind", ["row", "block"])
@pytest.mark.parametrize("m", [1, 16, 200, 3000])
def test_linear_matches_reference_at_model_size(scale_kind, m):
    device = torch.device("cuda")
    x, w = make_activations((m, 7168), device), Operand((2112, 7168), scale_kind, device, seed=2)
    assert_close(jitgemm.linear(x, w.q, w.scale), compute_reference(x, w, scale_kind))
