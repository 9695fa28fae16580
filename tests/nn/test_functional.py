"""The drop-ins for `scaled_mm` and `scaled_grouped_mm` of `torch.nn.functional`."""

import inspect

import pytest
import torch
import torch.nn.functional as F
from gemm_helpers import Operand, compute_grouped_reference

from jitgemm.nn.functional import ScalingType, SwizzleType, scaled_grouped_mm, scaled_mm
from jitgemm.testing import assert_close

SCALING_TYPES = {
    "tensor": ScalingType.TensorWise,
    "row": ScalingType.RowWise,
    "group": ScalingType.BlockWise1x128,
    "block": ScalingType.BlockWise128x128,
}


def build_arguments(x, w, x_kind, w_kind):
    """Return the positional arguments of `scaled_mm`, in the layouts that torch requires on CUDA."""
    x_scale, w_scale = x.scale, w.scale.mT
    if w_kind == "block":
        x_scale, w_scale = x_scale.mT.contiguous().mT, F.pad(w.scale, (0, -w.scale.shape[-1] % 4)).mT
    elif w.q.dim() == 3:
        x_scale, w_scale = x_scale.squeeze(-1), w.scale.squeeze(-1)
    return x.q, w.q.mT, x_scale, SCALING_TYPES[x_kind], w_scale, SCALING_TYPES[w_kind]


@pytest.mark.parametrize("function", [scaled_mm, scaled_grouped_mm])
def test_signature_matches_torch(function):
    def list_parameters(function):
        return [(name, parameter.default) for name, parameter in inspect.signature(function).parameters.items()]

    assert list_parameters(function) == list_parameters(getattr(F, function.__name__))


@pytest.mark.parametrize("kinds", [("tensor", "tensor"), ("row", "row"), ("group", "block")])
def test_scaled_mm_matches_reference(device, kinds):
    x, w = Operand((16, 256), kinds[0], device, seed=1), Operand((256, 256), kinds[1], device, seed=2)
    arguments, bias = build_arguments(x, w, *kinds), torch.randn(256, device=device)
    assert_close(scaled_mm(*arguments, bias=bias), x.dequantized @ w.dequantized.T + bias)
    if device.type == "cuda" and not torch.version.hip:
        assert_close(scaled_mm(*arguments), F.scaled_mm(*arguments), tolerance=0.005)


@pytest.mark.parametrize("kinds", [("row", "row"), ("group", "block")])
def test_scaled_grouped_mm_reads_offs_as_group_ends(device, kinds):
    x, w = Operand((48, 256), kinds[0], device, seed=1), Operand((3, 32, 256), kinds[1], device, seed=2)
    arguments, offs = build_arguments(x, w, *kinds), torch.tensor([16, 16, 32], dtype=torch.int32, device=device)
    result = scaled_grouped_mm(*arguments, offs=offs)
    assert_close(result, compute_grouped_reference(x, w, [16, 0, 16]))
    if device.type == "cuda" and kinds[0] == "row" and not torch.version.hip:
        assert_close(result[:32], F.scaled_grouped_mm(*arguments, offs=offs)[:32], tolerance=0.005)


def test_scaled_grouped_mm_multiplies_batches():
    x, w = Operand((3, 5, 256), "row", "cpu", seed=1), Operand((3, 32, 256), "row", "cpu", seed=2)
    result = scaled_grouped_mm(*build_arguments(x, w, "row", "row"), output_dtype=torch.float32)
    assert result.dtype == torch.float32
    assert_close(result, x.dequantized @ w.dequantized.mT)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"scale_recipe_a": ScalingType.BlockWise1x32}, "scale_recipe_a is .*BlockWise1x32"),
        ({"scale_recipe_b": ScalingType.TensorWise}, r"scale_b has shape \[1, 32\]"),
        ({"scale_a": [torch.ones(4, 1), torch.ones(1)]}, "scale_a has 2 levels"),
        ({"swizzle_a": SwizzleType.SWIZZLE_32_4_4}, "swizzle_a is"),
        ({"contraction_dim": (0, 1)}, "contraction_dim is"),
    ],
)
def test_scaled_mm_rejects_unsupported_arguments(change, message):
    x, w = Operand((4, 256), "row", "cpu", seed=1), Operand((32, 256), "row", "cpu", seed=2)
    arguments = inspect.signature(scaled_mm).bind(*build_arguments(x, w, "row", "row")).arguments
    with pytest.raises(ValueError, match=message):
        scaled_mm(**arguments | change)
