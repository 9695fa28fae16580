"""State that the linear and MoE hooks keep on SGLang's layers."""

from typing import Any

import torch
from sglang.srt.layers.quantization.mxfp8_input import batch_invariant_or_deterministic
from torch import Tensor

from jitgemm.plugins import support
from jitgemm.tensors.formats import FN
from jitgemm.tensors.preshuffle import PreshuffledWeight

_UPDATE_ERROR = "jitgemm converted this layer's weights as they loaded, so they cannot be updated; restart the server"


def record_reason(layer: Any, reason: str | None) -> None:
    layer.runs_on_jitgemm, layer.jitgemm_unsupported_reason = reason is None, reason
    # Stored, because a failed attribute lookup on a module takes microseconds.
    has_inverse_name = hasattr(layer, "weight_scale_inv") or hasattr(layer, "w13_weight_scale_inv")
    layer.jitgemm_scale_suffix = "_scale_inv" if has_inverse_name else "_scale"


def has_recorded_reason(layer: torch.nn.Module) -> bool:
    return hasattr(layer, "jitgemm_unsupported_reason")


def runs_on_jitgemm(layer: torch.nn.Module) -> bool:
    return getattr(layer, "runs_on_jitgemm", False)


def get_recorded_reason(layer: torch.nn.Module) -> str | None:
    method = getattr(layer, "scheme", None) or getattr(layer, "quant_method", layer)
    return getattr(layer, "jitgemm_unsupported_reason", f"the plugin has no hook for {type(method).__name__}")


def apply_batch_invariance() -> None:
    """SGLang enters its batch-invariant mode after the model has loaded, so this also reads the server's option."""
    if batch_invariant_or_deterministic():
        support.enable_batch_invariance()


def find_method_reason(method: object, weight: Tensor) -> str | None:
    if weight.dtype != FN:
        return f"the checkpoint stores the weight as {weight.dtype}"
    if getattr(method, "use_marlin", False):
        return "SGLang selected Marlin"
    block_shapes = (getattr(method, name, None) for name in ("weight_block_size", "w2_weight_block_size"))
    return support.find_device_reason(weight.device) or next(
        filter(None, map(support.find_block_shape_reason, block_shapes)), None
    )


def get_scale_name(layer: torch.nn.Module, weight_name: str) -> str:
    return f"{weight_name}{layer.jitgemm_scale_suffix}"


def is_converted(layer: torch.nn.Module) -> bool:
    is_preshuffled = any(isinstance(parameter, PreshuffledWeight) for parameter in layer.parameters(recurse=False))
    return is_preshuffled or getattr(layer, "_derived_weight_cache_error", None) == _UPDATE_ERROR


def store_parameter(layer: Any, name: str, value: Tensor) -> None:
    """Keep the parameter and its weight loader if `value` is its data. Otherwise replace it and forbid updates."""
    parameter = getattr(layer, name)
    if value.dtype != parameter.dtype or not value.is_set_to(parameter.data):
        setattr(layer, name, torch.nn.Parameter(value, requires_grad=False))
        layer._derived_weight_cache_error = _UPDATE_ERROR  # SGLang checks it before an online weight update
