"""Decides which weights the adapters preshuffle, and replaces their parameters.

Tuning results from AMD GPUs show a gain for block scales and none for row scales. Many models pass some weights to
their own kernels, which cannot read the layout, so only known layers of known models are preshuffled.
"""

from collections.abc import Callable
from typing import Any

import torch

from jitgemm.ops.preshuffle import preshuffle_weight
from jitgemm.plugins import PRESHUFFLE_VARIABLE, read_switch
from jitgemm.problem.gemm import SCALE_BLOCK
from jitgemm.tensors.preshuffle import PreshuffledWeight

EXPERT_WEIGHT_NAMES = ("w13_weight", "w2_weight")

_MODEL_TYPES = "deepseek_v2 deepseek_v3 glm4_moe kimi_k2 llama minimax_m2 mistral mixtral qwen3 qwen3_moe".split()  # noqa: SIM905
# Not ColumnParallelLinear, because latent attention reads kv_b_proj's weight, and no subclass, which may read its own.
_LINEAR_CLASS_NAMES = ("QKVParallelLinear", "MergedColumnParallelLinear", "RowParallelLinear")


def should_preshuffle_model(hf_config: Any) -> bool:
    return read_switch(PRESHUFFLE_VARIABLE, default=True) and getattr(hf_config, "model_type", None) in _MODEL_TYPES


def should_preshuffle_linear(layer: Any) -> bool:
    """For a layer with block scales. A K of one block runs on the row-scale kernels."""
    return type(layer).__name__ in _LINEAR_CLASS_NAMES and layer.weight.shape[1] > SCALE_BLOCK


def preshuffle_parameter(layer: torch.nn.Module, name: str) -> bool:
    """Replace the parameter and return True, unless its layout is already the fastest."""
    parameter = layer.get_parameter(name)
    if isinstance(parameter, PreshuffledWeight):
        return False
    if not isinstance(weight := preshuffle_weight(parameter.data), PreshuffledWeight):
        return False
    setattr(layer, name, torch.nn.Parameter(weight, requires_grad=False))
    _transfer_weight_loader(parameter, getattr(layer, name))
    return True


def _transfer_weight_loader(previous: Any, parameter: Any) -> None:
    """Make checkpoint updates of `parameter`, which has replaced `previous`, work in place. Free `previous`'s data."""
    previous.data = previous.data.new_empty(0)
    if type(previous) is torch.nn.Parameter:  # its loader reads attributes and writes to views
        vars(parameter).update(vars(previous))
    elif hasattr(previous, "weight_loader"):
        parameter.weight_loader = _make_staged_loader(previous)


def _make_staged_loader(previous: Any) -> Callable[..., Any]:
    """The loader calls methods of the engine's parameter class, so it gets `previous` with a temporary plain copy."""

    @torch.no_grad()
    def load_weight(parameter: PreshuffledWeight, *arguments: Any, **options: Any) -> Any:
        empty, previous.data = previous.data, parameter.unshuffle()
        try:
            result = previous.weight_loader(previous, *arguments, **options)
            parameter.copy_(previous.data)
            return result
        finally:
            previous.data = empty

    return load_weight
