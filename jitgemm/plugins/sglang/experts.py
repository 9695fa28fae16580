"""Hooks for FP8 MoE layers. They follow the conventions of SGLang's Triton runner."""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.layers.moe.moe_runner.base import MoeRunnerConfig
from sglang.srt.layers.moe.moe_runner.runner import MoeRunner
from sglang.srt.layers.moe.token_dispatcher.standard import StandardCombineInput, StandardDispatchOutput
from sglang.srt.layers.moe.utils import MoeRunnerBackend, get_moe_a2a_backend, get_moe_runner_backend
from sglang.srt.runtime_context import get_lora
from sglang.srt.utils.aiter import use_aiter
from torch import Tensor

from jitgemm.errors import JitGemmError
from jitgemm.ops.api import fused_moe
from jitgemm.ops.conversions import convert_fp8
from jitgemm.ops.prepare import prepare
from jitgemm.plugins import ENABLE_VARIABLE, support
from jitgemm.plugins.preshuffle import EXPERT_WEIGHT_NAMES
from jitgemm.plugins.sglang import preshuffle, weights
from jitgemm.problem.moe import Activation
from jitgemm.tensors.formats import fp8_dtype

_ACTIVATIONS = ("silu", "gelu", "gelu_tanh")
_USES_AITER = use_aiter()


def create_runner(original: Callable[..., None], method: Any, layer: Any, moe_runner_config: MoeRunnerConfig) -> None:
    original(method, layer, moe_runner_config)
    reason = (
        weights.find_method_reason(method, layer.w13_weight)
        or _find_option_reason(layer)
        or _find_config_reason(method, layer, moe_runner_config)
    )
    weights.record_reason(layer, reason)
    if reason is None:  # for this runner, the dispatcher maps expert ids to local ones or to -1
        method.runner = MoeRunner(MoeRunnerBackend.TRITON, moe_runner_config)


def process_weights(original: Callable[..., None], method: Any, layer: Any) -> None:
    if not weights.runs_on_jitgemm(layer):
        return original(method, layer)
    layer.jitgemm_bias_names = [name for name in ("w13_weight_bias", "w2_weight_bias") if hasattr(layer, name)]
    # A model may change the config after it constructs the layer: GigaChat 3.5 sets gemm1_clamp_limit.
    if reason := _find_config_reason(method, layer, layer.moe_runner_config):
        weights.record_reason(layer, reason)
        original(method, layer)
        if getattr(layer.w13_weight, "is_shuffled", False):  # the Triton runner of create_runner would misread it
            raise JitGemmError(f"{reason}, and SGLang shuffled the experts' weights; unset {ENABLE_VARIABLE}")
        return None
    if not weights.is_converted(layer):
        for name in EXPERT_WEIGHT_NAMES:
            _convert_weight(layer, name)
    if getattr(method, "weight_block_size", None) is not None:
        preshuffle.preshuffle_weights(layer, *EXPERT_WEIGHT_NAMES)
    w_gate_up, _, gate_up_scale, _ = _get_weights_and_scales(layer)
    weights.apply_batch_invariance()
    prepare(w_gate_up, gate_up_scale, mode="moe")
    return None


def apply_layer(
    original: Callable[..., StandardCombineInput], method: Any, layer: Any, dispatch_output: StandardDispatchOutput
) -> StandardCombineInput:
    if not weights.runs_on_jitgemm(layer):
        return original(method, layer, dispatch_output)
    config, x, routing = layer.moe_runner_config, dispatch_output.hidden_states, dispatch_output.topk_output
    out, topk_weights = x if config.inplace else None, routing.topk_weights
    if config.apply_router_weight_on_input:
        x, topk_weights = x * topk_weights.to(x.dtype), torch.ones_like(topk_weights)
    if config.routed_scaling_factor not in (None, 1) and not _USES_AITER:  # with AITER, the router applies the factor
        topk_weights = topk_weights * config.routed_scaling_factor
    result = fused_moe(
        x,
        *_get_weights_and_scales(layer),
        topk_weights,
        routing.topk_ids,
        activation=_select_activation(config),
        # A failed attribute lookup on a module takes microseconds.
        gate_up_bias=layer.w13_weight_bias if "w13_weight_bias" in layer.jitgemm_bias_names else None,
        down_bias=layer.w2_weight_bias if "w2_weight_bias" in layer.jitgemm_bias_names else None,
        out=out,
    )
    return StandardCombineInput(hidden_states=result)


def _is_clamped_swiglu(config: MoeRunnerConfig) -> bool:
    settings = config.activation, config.gemm1_clamp_limit, config.gemm1_alpha, config.gemm1_beta or 1
    return settings == ("silu", support.SWIGLU_LIMIT, support.SWIGLU_ALPHA, 1)


def _select_activation(config: MoeRunnerConfig) -> Activation:
    if _is_clamped_swiglu(config):
        return "swigluoai_interleaved" if config.gate_up_interleaved else "swigluoai"
    return config.activation


def _find_option_reason(layer: Any) -> str | None:
    if not (runner_backend := get_moe_runner_backend()).is_auto():
        return f"--moe-runner-backend is {runner_backend.value}"
    if not (all_to_all_backend := get_moe_a2a_backend()).is_none():
        return f"--moe-a2a-backend is {all_to_all_backend.value}"
    if get_lora().enable_lora or get_lora().lora_paths:
        return "LoRA is enabled"
    if not type(layer.quant_method).__module__.startswith("sglang.srt.layers.quantization."):
        return f"{type(layer.quant_method).__name__} wraps the quantization method"  # to offload or page experts
    return None


def _find_config_reason(method: Any, layer: Any, config: MoeRunnerConfig) -> str | None:
    if not config.is_gated or config.activation not in _ACTIVATIONS:
        return f"the activation is {'gated' if config.is_gated else 'ungated'} {config.activation}"
    for name in ("gemm1_alpha", "gemm1_beta", "gemm1_clamp_limit", "swiglu_limit"):
        if getattr(config, name) is not None and not _is_clamped_swiglu(config):
            return f"the activation has {name} = {getattr(config, name)}"
    if config.no_combine:
        return "the model combines the experts' outputs itself"
    if config.top_k is None or (config.apply_router_weight_on_input and config.top_k != 1):
        return f"top_k is {config.top_k} and apply_router_weight_on_input is {config.apply_router_weight_on_input}"
    expert_count, hidden_size, inner_size = layer.w2_weight.shape
    if inner_size != config.intermediate_size_per_partition:
        return f"SGLang padded the intermediate size {config.intermediate_size_per_partition} to {inner_size}"
    has_block_scales = getattr(method, "weight_block_size", None) is not None
    return support.find_experts_reason(
        config.params_dtype, expert_count, config.top_k, hidden_size, inner_size, has_block_scales
    )


def _convert_weight(layer: Any, name: str) -> None:
    scale_name = weights.get_scale_name(layer, name)
    w, scale = getattr(layer, name).data, getattr(layer, scale_name).data
    if scale.dim() == 2 and scale.shape[1] != w.shape[1]:  # one scale each for gate and up: avoid requantizing them
        scale = scale.repeat_interleave(w.shape[1] // scale.shape[1], dim=1)
    w, scale = convert_fp8(w, scale, fp8_dtype(w.device))
    weights.store_parameter(layer, name, w)
    weights.store_parameter(layer, scale_name, scale)


def _get_weights_and_scales(layer: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    gate_up_scale, down_scale = (getattr(layer, weights.get_scale_name(layer, name)) for name in EXPERT_WEIGHT_NAMES)
    return layer.w13_weight, layer.w2_weight, gate_up_scale, down_scale
