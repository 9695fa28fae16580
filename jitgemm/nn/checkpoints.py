"""Validation of a layer's FP8 tensors, with the names, shapes and dtypes that checkpoints use."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from jitgemm.nn.weight_scales import infer_scale_layout
from jitgemm.problem.gemm import ScaleKind
from jitgemm.tensors.formats import FN, FNUZ
from jitgemm.tensors.scales import get_quantized_scale_shape, infer_scale_granularities

SCALE_SUFFIXES = ("_scale", "_scale_inv")  # despite its name, the second is a multiplier too
ZERO_POINT_NAMES = ("weight_zero_point", "input_zero_point")  # compressed-tensors may store them though they are zero
# The stored name of each tensor that controls the quantization of the input.
INPUT_SCALE_NAMES = {
    "input_scale": "input_scale",
    "activation_scale": "input_scale",
    "input_scale_ub": "input_scale_ub",
}


def check_zero_point(name: str, zero_point: Tensor) -> None:
    if not zero_point.is_meta and zero_point.float().any():
        raise ValueError(f"{name} is not zero, and only symmetric quantization is supported")


def read_float_tensor(name: str, value: Any) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, not {type(value).__name__}")
    if not value.is_floating_point():
        raise TypeError(f"{name} must hold floating-point numbers, not {value.dtype}")
    return value.detach().float()


def read_input_scale(name: str, value: Any) -> Tensor:
    scale = read_float_tensor(name, value)
    if scale.numel() != 1:
        raise ValueError(f"{name} must be one value, but it has shape {list(scale.shape)}")
    return scale.reshape(())


def read_weight_scale(name: str, value: Any, shape: Sequence[int], preferred: ScaleKind) -> tuple[Tensor, ScaleKind]:
    """Return the scale in its stored shape, and its kind. If several kinds match, they are equivalent."""
    scale = read_float_tensor(name, value)
    if len(shape) == 3:
        kind = infer_scale_layout(scale, shape)[0]
        if kind == "tensor":
            raise ValueError(f"{name} is one value, but a stack of experts needs row or block scales")
        return scale, kind
    kinds: list[ScaleKind] = [kind for kind, _ in infer_scale_granularities(name, scale, shape) if kind != "group"]
    if not kinds:
        raise ValueError(
            f"{name} has shape {list(scale.shape)}, which is one scale for each 1×128 group; "
            "a weight needs one for the tensor, each row or each 128×128 block"
        )
    if (
        preferred not in kinds
        and set(kinds) == {"block"}
        and scale.shape == (1, shape[0])
        and not name.endswith("_inv")
    ):
        raise ValueError(
            f"{name} has shape {list(scale.shape)}, which for a weight of shape {list(shape)} can be row scales or "
            f'block scales; reshape it to [{shape[0]}, 1] for the first, or use scales="block" for the second'
        )
    kind = preferred if preferred in kinds else kinds[0]
    return scale.reshape(get_quantized_scale_shape(kind, shape)).contiguous(), kind


def convert_to_e4m3fn(data: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    """Return the same real values as e4m3fn data. Exact, unless e4m3fnuz data holds both ±240 and values under 2⁻⁶."""
    if data.dtype != FNUZ:
        return data, scale
    if data.is_meta:
        return data.to(FN), scale
    values = data.to(torch.bfloat16)
    if (values.abs() > torch.finfo(FN).max / 2).any():
        return values.to(FN), scale
    return (values * 2).to(FN), scale / 2
