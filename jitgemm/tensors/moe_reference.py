"""A MoE layer in plain torch: the CPU path, and the reference for the kernels."""

import math

import torch
import torch.nn.functional as F

from jitgemm.problem.moe import Activation
from jitgemm.problem.quantizers import FP8_LIMITS
from jitgemm.tensors import reference
from jitgemm.tensors.formats import get_dtype_name
from jitgemm.tensors.moe import MoeArguments, MoeSignature, view_expert_scale
from jitgemm.tensors.scales import ScaleGranularity, ScaleLike

_SWIGLU_LIMIT, _SWIGLU_ALPHA = 7.0, 1.702  # gpt-oss's


def apply_activation(activation: Activation, gate_up: torch.Tensor) -> torch.Tensor:
    is_interleaved = activation == "swigluoai_interleaved"
    gate, up = (gate_up[..., ::2], gate_up[..., 1::2]) if is_interleaved else gate_up.tensor_split(2, dim=-1)
    if activation == "swigluoai" or is_interleaved:
        gate = gate.clamp(max=_SWIGLU_LIMIT)
        return gate * torch.sigmoid(_SWIGLU_ALPHA * gate) * (up.clamp(-_SWIGLU_LIMIT, _SWIGLU_LIMIT) + 1)
    if activation == "silu":
        return F.silu(gate) * up
    return F.gelu(gate, approximate="tanh" if activation == "gelu_tanh" else "none") * up


def compute_moe(signature: MoeSignature, arguments: MoeArguments, dtype: torch.dtype) -> torch.Tensor:
    """Return the layer's result, computed in `dtype`. Each projection's input is quantized per 1×128 group."""
    x, w_gate_up, w_down, gate_up_scale, down_scale, topk_weights, topk_ids, gate_up_bias, down_bias, *_ = arguments
    result = x.new_zeros(x.shape, dtype=dtype)
    if not result.numel():
        return result
    local_ids = _map_to_local_ids(topk_ids, arguments.expert_map)
    with torch.autocast(x.device.type, enabled=False):
        for expert in local_ids[(local_ids >= 0) & (local_ids < signature.experts)].unique().tolist():
            tokens, slots = (local_ids == expert).nonzero(as_tuple=True)
            gate_up = _apply_projection(
                x[tokens].to(dtype), w_gate_up, gate_up_scale, signature.gate_up_granularity, gate_up_bias, expert
            )
            activated = apply_activation(signature.activation, gate_up)
            down = _apply_projection(activated, w_down, down_scale, signature.down_granularity, down_bias, expert)
            result.index_add_(0, tokens, down * topk_weights[tokens, slots, None].to(dtype))
    return result


def _map_to_local_ids(ids: torch.Tensor, expert_map: torch.Tensor | None) -> torch.Tensor:
    if expert_map is None:
        return ids
    is_valid = (ids >= 0) & (ids < len(expert_map))
    return F.pad(expert_map, (0, 1), value=-1)[ids.where(is_valid, len(expert_map))]


def _apply_projection(
    rows: torch.Tensor,
    w: torch.Tensor,
    scale: ScaleLike,
    granularity: ScaleGranularity,
    bias: torch.Tensor | None,
    expert: int,
) -> torch.Tensor:
    limit = FP8_LIMITS[get_dtype_name(w.dtype)]
    row_scales = reference.compute_scales(rows[None].float(), "group", limit, math.inf)
    quantized = reference.quantize_values(rows[None], row_scales, "group", limit, w.dtype)
    scale, kind = view_expert_scale(scale, granularity, w)
    expert_scale = scale[expert, None] if isinstance(scale, torch.Tensor) else scale
    weight = reference.apply_scale(w[expert, None], expert_scale, kind, rows.dtype)[0]
    projected = reference.apply_scale(quantized, row_scales, "group", rows.dtype)[0] @ weight.T
    return projected if bias is None else projected + bias[expert].to(rows.dtype)
