"""An operation's custom op is derived from its function's signature."""

from typing import NamedTuple

import pytest
import torch

from jitgemm.ops import custom_ops
from jitgemm.ops.operation import Operation
from jitgemm.tensors.scales import ScaleLike


class AffineArguments(NamedTuple):
    """The field order differs from the signature's, and `unused` is not a parameter."""

    x: torch.Tensor
    bias: torch.Tensor | None
    unused: None
    scale: ScaleLike
    out: torch.Tensor | None


def plan_affine(device_context, arguments, negate):
    return lambda x, bias, unused, scale, out: (-x if negate else x) * scale + (0 if bias is None else bias)


def apply_affine(
    x: torch.Tensor, scale: ScaleLike, negate: bool, out: torch.Tensor | None = None, bias: torch.Tensor | None = None
) -> torch.Tensor: ...


@pytest.fixture(scope="module")
def call_affine():
    operation = Operation("test_affine", plan_affine, AffineArguments, lambda arguments, _: arguments.x.clone())
    operation.declare_signature(apply_affine)
    return custom_ops.register_operation(operation)


def test_build_schema_splits_scales_and_gives_defaults_after_out():
    expected = "(Tensor x, Tensor? scale, float? scale_value, bool negate, Tensor? bias=None) -> Tensor"
    assert custom_ops.build_schema(apply_affine) == expected


def test_build_schema_rejects_other_default_after_out():
    def apply_flag(x: torch.Tensor, out: torch.Tensor | None = None, flag: bool = True) -> torch.Tensor: ...

    with pytest.raises(TypeError, match="flag follows out"):
        custom_ops.build_schema(apply_flag)


@pytest.mark.parametrize("scale", [2.0, torch.tensor(2.0)], ids=["float", "tensor"])
def test_register_operation_maps_parameters_by_name(call_affine, scale):
    x, out = torch.tensor([1.0, 2.0]), torch.zeros(2)
    assert call_affine((x, torch.ones(2), None, scale, out), (True,)) is out
    assert out.tolist() == [-1.0, -3.0]


def test_register_operation_accepts_call_without_trailing_parameter(call_affine):
    x = torch.tensor([1.0, 2.0], requires_grad=True)
    assert torch.ops.jitgemm.test_affine(x, None, 2.0, False).tolist() == [2.0, 4.0]
    assert torch.ops.jitgemm.test_affine(x.to("meta"), None, 2.0, False).shape == (2,)
