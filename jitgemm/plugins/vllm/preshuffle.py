"""Preshuffles a loaded model's block-scale weights, unless a vLLM option needs their memory in the plain layout."""

import sys
from typing import Any

import torch
from vllm import envs
from vllm.config import get_current_vllm_config_or_none
from vllm.model_executor.model_loader.reload.direct import direct_reload_refusal
from vllm.model_executor.utils import is_weights_pre_processed

from jitgemm.plugins import preshuffle
from jitgemm.plugins.vllm import experts, linear

has_preshuffled_weights = False  # in this process; part of vLLM's compile cache key


def preshuffle_layers(model: torch.nn.Module, kernels: dict[torch.nn.Module, Any]) -> None:
    """`kernels` maps each layer that runs on jitgemm to its kernel."""
    global has_preshuffled_weights
    if not _should_preshuffle(get_current_vllm_config_or_none()):
        return
    for layer, kernel in kernels.items():
        for name in _list_weight_names(layer, kernel):
            if preshuffle.preshuffle_parameter(layer, name):
                has_preshuffled_weights = True
                # Without this record vLLM reloads layerwise, with copy_. A direct reload writes to the storage.
                vars(model).pop("_ckpt_param_names", None)


def _should_preshuffle(config: Any) -> bool:
    return (
        config is not None
        and config.model_config is not None
        and preshuffle.should_preshuffle_model(config.model_config.hf_config)
        and direct_reload_refusal(config) is None  # offloading, among others
        and envs.VLLM_RELOAD_MODE != "direct"
        and config.weight_transfer_config is None
        and not config.parallel_config.enable_eplb
        # These share or send the weights' memory.
        and not is_weights_pre_processed()
        and config.load_config.load_format not in ("ipc_cache", "model_share", "modelexpress")
        and "vllm.preload.daemon" not in sys.modules
    )


def _list_weight_names(layer: torch.nn.Module, kernel: Any) -> tuple[str, ...]:
    if isinstance(kernel, experts.JitGemmExperts):
        return preshuffle.EXPERT_WEIGHT_NAMES if kernel.quant_config.is_block_quantized else ()
    is_block_linear = isinstance(kernel, linear.JitGemmBlockLinearKernel) and not linear.is_batched_layer(layer)
    return ("weight",) if is_block_linear and preshuffle.should_preshuffle_linear(layer) else ()
