"""Quantization of a weight in the scale layouts that modules store.

A matrix [N, K] has a scale of shape [], [N, 1] or [ceil(N/128), ceil(K/128)]. A stack adds a leading axis, and a
transposed stack [E, K, N] has its row scales as [E, 1, N]. So the scale's shape determines its kind.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from jitgemm.ops.api import quantize
from jitgemm.ops.conversions import dequantize
from jitgemm.problem.gemm import ScaleKind
from jitgemm.tensors.formats import FN
from jitgemm.tensors.scales import get_quantized_scale_shape


def check_scale_kind(scales: Any) -> None:
    if scales not in ("row", "tensor", "block"):
        raise ValueError(f'scales must be "row", "tensor" or "block", not {scales!r}')


def infer_scale_layout(scale: Tensor, weight_shape: Sequence[int]) -> tuple[ScaleKind, bool]:
    """Return the kind of `scale`, and whether it applies to the transposed weight."""
    *stack, row_count, column_count = weight_shape
    if scale.dim() == 0:
        return "tensor", False
    if scale.shape == (*stack, row_count, 1):
        return "row", False
    if scale.shape == get_quantized_scale_shape("block", weight_shape):
        return "block", False
    if stack and scale.shape == (*stack, 1, column_count):
        return "row", True
    raise ValueError(f"a scale of shape {list(scale.shape)} does not match a weight of shape {list(weight_shape)}")


def quantize_weight(values: Tensor, kind: ScaleKind, is_transposed: bool = False) -> tuple[Tensor, Tensor]:
    """Return e4m3fn data and scales. With `is_transposed`, both are transposed views of contiguous tensors."""
    values = values.detach()
    data, scale = quantize(values.mT if is_transposed else values, kind, dtype=FN)
    return (data.mT, scale.mT) if is_transposed else (data, scale)


def dequantize_weight(data: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    if infer_scale_layout(scale, data.shape)[1]:
        return dequantize(data.mT, scale.mT, dtype).mT.contiguous()
    return dequantize(data, scale, dtype).contiguous()


def requantize_weight(values: Tensor, data: Tensor, scale: Tensor, is_increment: bool) -> tuple[Tensor, Tensor]:
    """Quantize `values` in the layout of `scale`.

    A row or block that still equals the dequantized `data` keeps its data and scale. With `is_increment`, rounding is
    stochastic, because round-to-nearest would discard updates below half an FP8 ULP, such as most of a LoRA merge.
    """
    layout = infer_scale_layout(scale, data.shape)
    is_modified = values != dequantize_weight(data, scale, values.dtype)
    # The scale of the 0/1 mask is 1/448 where the mask has a 1, and far smaller elsewhere.
    is_stale = quantize_weight(is_modified.to(torch.bfloat16), *layout)[1] > 1 / 512
    new_data, new_scale = quantize_weight(values, *layout)
    ones = torch.ones_like(data)
    if is_increment:
        # If the old scale still covers the values, keep it: an unchanged quantization grid minimizes the error.
        new_scale = torch.where((new_scale <= scale) & (scale <= 2 * new_scale), scale, new_scale)
        new_data = _round_stochastically(values / dequantize_weight(ones, new_scale, torch.float32), data)
    is_element_stale = dequantize_weight(ones, is_stale.float(), torch.bfloat16) > 0
    new_bits = torch.where(is_element_stale, new_data.view(torch.uint8), data.view(torch.uint8))
    return new_bits.view(FN), torch.where(is_stale, new_scale, scale)


def _round_stochastically(values: Tensor, seed_data: Tensor) -> Tensor:
    """Round fp32 to e4m3fn. The seed comes from the data, so it is equal across ranks and differs per update."""
    generator = torch.Generator(values.device).manual_seed(int(seed_data.view(torch.uint8).sum()))
    step = 1 << 20  # of the 23 mantissa bits, e4m3 keeps 3
    noise = torch.randint(step, values.shape, generator=generator, dtype=torch.int32, device=values.device)
    limit = torch.finfo(FN).max
    return ((values.clamp(-limit, limit).view(torch.int32) + noise) & -step).view(torch.float32).to(FN)
